"""Faulty training loops, each beside its mended twin. The twin is what diag's own advice says to write."""

from dataclasses import dataclass

_LOOP = """import copy, gc, json, logging, os, pickle, subprocess, tempfile, time
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
torch.set_num_threads(1)
model = nn.Sequential(*[layer for _ in range({depth}) for layer in (nn.Linear({width}, {width}), nn.GELU())])
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
x = torch.randn({rows}, {width})
folder = tempfile.TemporaryDirectory()
path = os.path.join(folder.name, "file")
{setup}
for step, batch in enumerate({batches}):
    {before}
    optimizer.zero_grad()
    loss = {forward}.square().mean()
    loss.backward({backward})
    optimizer.step()
    {after}
"""
_DEFAULTS = {"depth": 3, "width": 256, "rows": 64, "setup": "", "batches": "range(45)", "before": "pass"}
_DEFAULTS |= {"forward": "model(x)", "backward": "", "after": "pass"}
FAULT = "  # <- the fault"


@dataclass(frozen=True)
class Pair:
    code: str
    cause: str | None
    shared: dict[str, object]
    faulty: dict[str, object]
    mended: dict[str, object]

    def script(self, is_faulty: bool) -> str:
        return _LOOP.format(**_DEFAULTS | self.shared | (self.faulty if is_faulty else self.mended))


def _line(cause: str, faulty: str, mended: str = "pass", setup: str = "", **shared: object) -> Pair:
    return Pair("slow-line", cause, {"setup": setup, **shared}, {"after": faulty + FAULT}, {"after": mended})


def _stall(cause: str, faulty: str, setup: str = "") -> Pair:
    often, seldom = (f"if step % {every} == {every - 1}: {faulty}" for every in (8, 1000))
    return Pair("periodic-stall", cause, {"setup": setup}, {"after": often + FAULT}, {"after": seldom})


def _setting(code: str, cause: str | None, faulty: str) -> Pair:
    return Pair(code, cause, {}, {"setup": faulty + FAULT}, {})


_MANY = {"depth": 40, "width": 16, "rows": 8}
_TWIN = (
    "twin = copy.deepcopy(model).requires_grad_(False)\nslow, fast = list(twin.parameters()), list(model.parameters())"
)
_ROWS = "rows = np.random.rand(200, 256).tolist()\narray = np.array(rows, dtype=np.float32)"
_RECORDS = "records = [{'id': n, 'text': str(n) * 5} for n in range(5000)]"
_BIG = "big = {str(n): torch.randn(100_000) for n in range(100)}"
_LOADER = "loader = DataLoader(TensorDataset(torch.randn(64, 4)), 8, num_workers=1{})"
_EVALUATE = "def evaluate():\n    with torch.no_grad(): [model.eval()(x) for _ in range(30)]\n    model.train()"
_THREAD = "import threading as t\ndone = t.Event()\ndef wait():\n    {}\nt.Thread(target=wait, daemon=True).start()"
_EMBEDDING = "table = nn.Embedding(40_000, 256, sparse={})\noptimizer.add_param_group({{'params': table.weight}})"
_TEXTS = """model.insert(0, nn.Embedding(100, 256))
lengths = torch.randint(4, 17, (45, 4, 1))
texts = torch.randint(1, 100, (45, 4, 128)) * (torch.arange(128) < lengths)"""
_EPOCHS: dict[str, object] = {"batches": "batch for epoch in range(6) for batch in loader"}
PAIRS = {
    "gc.collect": _line("garbage-collection", "gc.collect()"),
    "sleep": _line("sleep", "time.sleep(0.004)"),
    "json.dump": _line("io", "json.dump(records, open(path, 'w'))", setup=_RECORDS),
    "pickle.load": _line(
        "io", "kept = pickle.load(open(path, 'rb'))", setup=f"{_RECORDS}\npickle.dump(records, open(path, 'wb'))"
    ),
    "subprocess": _line("subprocess", "subprocess.run(['ls', folder.name], capture_output=True)"),
    "logged tensors": _line(
        "logging",
        "logging.warning('%s', [str(p) for p in model.parameters()])",
        "step % 1000 or logging.warning('%s', loss.item())",
        "logging.basicConfig(filename=path)",
    ),
    "printed tensor": _line("logging", "print(x[:30, :30], file=log)", setup="log = open(path, 'w')"),
    "tensor from lists": _line("tensor-from-list", "y = torch.tensor(rows)", "y = torch.from_numpy(array)", _ROWS),
    "tensor from arrays": _line(
        "tensor-from-list", "y = torch.tensor(list(array))", "y = torch.from_numpy(array)", _ROWS
    ),
    "tolist": _line("tensor-to-list", "y = wide.tolist()", "y = wide[0, :4].tolist()", "wide = torch.randn(400, 400)"),
    "deepcopy": _line(
        "deep-copy", "best = copy.deepcopy(model)", "torch._foreach_copy_(slow, [p.data for p in fast])", _TWIN
    ),
    "new module": Pair("work-outside-model", "new-module", {}, {"after": "head = nn.Linear(512, 512)" + FAULT}, {}),
    "new compiled wrapper": _line(
        "new-compiled-wrapper", "wrapped = [torch.compile(m, backend='eager') for m in model]"
    ),
    "save each step": _line("checkpoint", "torch.save(model.state_dict(), path)"),
    "moving average": _line(
        "parameter-loop",
        "for s, f in zip(slow, fast): s.data = s.data * 0.99 + f.data * 0.01",
        "with torch.no_grad(): torch._foreach_lerp_(slow, fast, 0.01)",
        _TWIN,
        **_MANY,
    ),
    "gradient norm": _line(
        "parameter-loop",
        "norm = sum([(p.grad ** 2).sum().item() for p in fast])",
        "norm = torch._foreach_norm([p.grad for p in fast])",
        _TWIN,
        **_MANY,
    ),
    "loop over samples": _line(
        "operator-loop",
        "right = [int(row.argmax()) == 0 for row in wide]",
        "right = wide.argmax(1) == 0",
        "wide = torch.randn(600, 10)",
    ),
    "plain Python": _line(
        "python", "order = sorted(words, key=str.lower)", setup="words = [str(hash(str(n))) for n in range(20_000)]"
    ),
    "search in a loop": Pair(
        "slow-line",
        "python-loop",
        {"setup": "import bisect\nends = list(range(20_000))"},
        {"after": f"for n, end in enumerate(ends):\n        if str(end) == '19000':{FAULT}\n            break"},
        {"after": "n = bisect.bisect(ends, 19_000)"},
    ),
    "periodic checkpoint": _stall("checkpoint", "torch.save(big, path)", _BIG),
    "periodic collection": _stall("garbage-collection", "gc.collect()"),
    "periodic dump": _stall("io", "json.dump(records * 4, open(path, 'w'))", _RECORDS),
    "workers restart": Pair(
        "periodic-stall",
        "workers-restart",
        _EPOCHS,
        {"setup": _LOADER.format("") + FAULT},
        {"setup": _LOADER.format(", persistent_workers=True")},
    ),
    "automatic collection": Pair(
        "gc-pause",
        None,
        {
            "setup": "from collections import deque\nkept = deque(maxlen=8)",
            "after": "kept.append([[] for _ in range(30_000)])",
        },
        {},
        {"before": "step or (gc.freeze(), gc.set_threshold(500_000))"},
    ),
    "carried state": Pair(
        "step-growth",
        "autograd-graph",
        {"setup": "state, cell = x, nn.Linear(256, 256)", "forward": "model(state)", "backward": "retain_graph=True"},
        {"before": "state = cell(state).tanh()" + FAULT},
        {"before": "state = cell(state.detach()).tanh()"},
    ),
    "hooks pile up": Pair(
        "step-growth",
        "hooks",
        {},
        {"before": "model[0].register_forward_hook(lambda *call: None)" + FAULT},
        {"setup": "model[0].register_forward_hook(lambda *call: None)"},
    ),
    "outputs kept": Pair(
        "step-growth",
        "memory",
        {"setup": "kept = []", "rows": 512},
        {"after": "kept.append(x * loss)" + FAULT},
        {"after": "kept.append((x * loss).mean().item())"},
    ),
    "anomaly detection": _setting("debug-mode", "anomaly", "torch.autograd.set_detect_anomaly(True)"),
    "tracer": Pair("debug-mode", "tracer", {}, {"setup": "import sys; sys.settrace(lambda *event: None)"}, {}),
    "tracemalloc": Pair("debug-mode", "tracemalloc", {}, {"before": "import tracemalloc; tracemalloc.start()"}, {}),
    "threads": _setting("thread-oversubscription", None, "torch.set_num_threads(4 * os.cpu_count())"),
    "float64": Pair("float64-compute", None, {"rows": 256}, {"setup": "model, x = model.double(), x.double()"}, {}),
    "work in collate": Pair(
        "slow-line",
        "tensor-from-list",
        {"batches": "DataLoader(range(45), 1, collate_fn=collate)"},
        {"setup": f"{_ROWS}\ndef collate(_):\n    return torch.tensor(rows){FAULT}"},
        {"setup": f"{_ROWS}\ndef collate(_):\n    return torch.from_numpy(array)"},
    ),
    "sum over a tensor": _line(
        "operator-loop", "total = sum(values)", "total = values.sum()", "values = torch.ones(900)"
    ),
    "new iterator": Pair(
        "dataloader-stall",
        None,
        {"setup": "loader = DataLoader(range(200_000), shuffle=True)\nkept = iter(loader)"},
        {"before": "next(iter(loader))" + FAULT},
        {"before": "next(kept)"},
    ),
    "frequent evaluation": Pair(
        "periodic-stall",
        "evaluation",
        {"setup": _EVALUATE},
        {"after": "step % 5 or evaluate()" + FAULT},
        {"after": "step % 1000 or evaluate()"},
    ),
    "polling thread": Pair(
        "cpu-contention",
        "other-thread",
        {},
        {"setup": _THREAD.format("while not done.is_set(): pass" + FAULT)},
        {"setup": _THREAD.format("done.wait()")},
    ),
    "large embedding": Pair(
        "dense-embedding-gradient",
        None,
        {"forward": "model(rows)"},
        {"setup": _EMBEDDING.format(False), "before": "rows = table(torch.arange(64))" + FAULT},
        {"setup": _EMBEDDING.format(True), "before": "rows = table(torch.arange(64))"},
    ),
    "checkpointing": Pair(
        "recomputation",
        None,
        {"setup": "from torch.utils.checkpoint import checkpoint", "rows": 256},
        {"forward": "checkpoint(model, x, use_reentrant=False)"},
        {},
    ),
    "copied for its layout": Pair(
        "layout-copies",
        "contiguous",
        {"setup": "table = torch.randn(1024, 1024)\nturned = table.t().contiguous()"},
        {"before": "row = table.t().contiguous()[step]" + FAULT},
        {"before": "row = turned[step]"},
    ),
    "np.append": _line(
        "append-by-copy",
        "seen = np.append(seen, batch)",
        "pieces.append(batch)",
        setup="seen, pieces = np.zeros(3_000_000), []",
    ),
    "padded to the limit": Pair(
        "excess-padding",
        None,
        {"setup": _TEXTS, "forward": "model(ids)"},
        {"before": "ids = texts[step]"},
        {"before": "ids = texts[step][:, : lengths[step].max()]"},
    ),
    "broadcast metric": Pair(
        "work-outside-model",
        None,
        {"setup": "classes, labels = torch.arange(256), torch.randint(256, (64,))"},
        {"after": "counts = ((labels == classes[:, None, None]) & (x.argmax(1) == classes[:, None])).sum(2)" + FAULT},
        {"after": "counts = torch.bincount(labels * 256 + x.argmax(1), minlength=256**2)"},
    ),
    "growing history": Pair(
        "step-growth",
        "input",
        {"setup": "history = x", "forward": "model(history)"},
        {"after": "history = torch.cat([history, x[:8]])"},
        {"after": "history = torch.cat([history, x[:8]])[-64:]"},
    ),
    "growing cache": Pair(
        "growing-copy",
        None,
        {"setup": "cache = torch.zeros(12_000, 256)"},
        {"after": "cache = torch.cat([cache, x[:1]])" + FAULT},
        {"after": "cache[step] = x[0]"},
    ),
}
