"""The text of the scripts that `diag repro` writes."""

import json
import re
from pathlib import Path

from diag.errors import DiagError
from diag.results import OperatorShape, Run

_TIMING = """

def seconds_per_call(call, calls):
    if DEVICE != "cpu":
        torch.accelerator.synchronize()
    began = time.perf_counter()
    for _ in range(calls):
        call()
    if DEVICE != "cpu":
        torch.accelerator.synchronize()
    return (time.perf_counter() - began) / calls


def compare(calls):
    for call in calls.values():
        seconds_per_call(call, 4 * CYCLE)
    repeats = {name: CYCLE * int(1 + 0.05 / CYCLE / seconds_per_call(call, CYCLE)) for name, call in calls.items()}
    rounds = [{name: seconds_per_call(call, repeats[name]) for name, call in calls.items()} for _ in range(15)]
    for name in calls:
        median = statistics.median(times[name] for times in rounds)
        print(f"{name}: {median * 1e6:.1f} us per call (first reported: {REPORTED_US[name]:.1f} us)")

"""
_MODEL = """
def ask(*names):
    name = next(name for name in names if hasattr(target, name))
    offered = getattr(target, name)
    if not name.startswith("get_"):
        return copy.deepcopy(offered)
    taken = inspect.signature(offered).parameters
    return offered(**{key: value for key, value in OPTIONS.items() if key in taken})


def placed(value):
    if isinstance(value, torch.nn.Module) or (isinstance(value, torch.Tensor) and value.is_floating_point()):
        return value.to(DEVICE, OPTIONS.get("dtype"))
    return value.to(DEVICE) if isinstance(value, torch.Tensor) else value


def step_for(backend):
    torch.manual_seed(SEED)
    has_model = hasattr(target, "get_model") or hasattr(target, "model")
    model = placed(ask("get_model", "model") if has_model else target.Model(*ask("get_init_inputs")))
    given = ask("get_inputs", "inputs")
    batches = itertools.islice(given, CYCLE) if isinstance(given, Iterator) else [given]
    inputs = itertools.cycle([tree_map(placed, batch) for batch in batches])
    own_step = getattr(target, "step", None)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5) if TRAINS and not own_step else None
    if isinstance(model, torch.nn.Module):
        if not own_step:
            model.train(TRAINS)
        model.forward = functools.partial(backend(copy.copy(model)))  # a bare module would become a child
    else:
        model = backend(model)

    def step():
        batch = next(inputs)
        if own_step:
            return own_step(model, batch)
        with torch.set_grad_enabled(TRAINS):
            positional = batch if isinstance(batch, (tuple, list)) else (batch,)
            output = model(**batch) if isinstance(batch, Mapping) else model(*positional)
        if optimizer:
            optimizer.zero_grad()
            loss = next(leaf for leaf in tree_leaves(output) if getattr(leaf, "requires_grad", False))
            (loss.float().square().mean() if loss.ndim else loss).backward()
            optimizer.step()

    return step


compare({name: step_for(backend) for name, backend in BACKENDS.items()})
"""
_MODEL_IMPORTS = """import copy
import functools
import inspect
import itertools
import statistics
import time
from collections.abc import Iterator, Mapping

import torch
from torch.utils._pytree import tree_leaves, tree_map

import model as target
"""
_EXECUTORS = {
    "eager": 'getattr(model, "forward", model)',
    "compile": "torch.compile(model)",
    "reduce-overhead": 'torch.compile(model, mode="reduce-overhead")',
    "max-autotune": 'torch.compile(model, mode="max-autotune")',
    "thunder": "with_thunder(model).jit(model)",
    "thunder-cudagraph": "with_thunder(model).jit(model, transforms=[thunder_graphs()])",
    "thunderfx": "torch.compile(model, backend=thunder_compiler(model))",
}
_CHANGES = {
    "autocast": "model.forward = torch.autocast(DEVICE, dtype=AUTOCAST)(model.forward)",
    "channels-last": "model.to(memory_format=torch.channels_last)",
    "sdpa": 'model.set_attn_implementation("sdpa")',
    "eager-attention": 'model.set_attn_implementation("eager")',
}
_THUNDER = """

def with_thunder(model, uses_jit=True):
    made = []
    thunder = thunder_repairs.import_thunder(made)
    if DEVICE == "cuda":
        thunder_repairs.mend_nvfuser(thunder, made)
    thunder_repairs.repair_fast_path(model, made)
    if uses_jit:
        thunder_repairs.repair_for_jit(model, False, made)
    else:
        thunder_repairs.repair_for_fx(made)
    for repair in made:
        print("repair:", repair)
    return thunder


def thunder_compiler(model):
    with_thunder(model, uses_jit=False)
    from thunder.dynamo import ThunderCompiler

    return ThunderCompiler()


def thunder_graphs():
    from thunder.transforms.cudagraph import CUDAGraphTransform

    return CUDAGraphTransform()
"""
_OUR_IMPORT = "from diag.recording.hooks.patching import replace\n"
_HUB_MODEL = """import torch
import transformers

CONFIG = transformers.AutoConfig.from_pretrained({name!r}, use_cache=False)
INPUTS = {inputs!r}


def get_model():
    return getattr(transformers, {kind!r})(CONFIG)  # random weights take as long as trained ones


def get_inputs():
    made = {{}}
    for name, (dtype, shape) in INPUTS.items():
        if "float" in dtype:
            made[name] = torch.randn(shape)
        elif name.endswith("mask"):
            made[name] = torch.ones(shape, dtype=torch.long)
        else:
            made[name] = torch.randint(5, CONFIG.get_text_config().vocab_size, shape)
    return made
"""
_ONLY_TENSORS = re.compile(r"aten::(mm|bmm|addmm|baddbmm|add|sub|mul|div|gelu|relu|silu|tanh|sigmoid|copy_)")
_ATTENTION = re.compile(r"aten::_scaled_dot_product_\w+_attention(_for_cpu)?")


def _function_for(number: int, backend: str) -> str:
    changes, executor = [], _EXECUTORS["eager"]
    for stage in backend.split("+"):
        if stage in _CHANGES:
            changes.append(_CHANGES[stage])
        elif stage.startswith("compile:"):
            executor = f"torch.compile(model, backend={stage.removeprefix('compile:')!r})"
        elif stage in _EXECUTORS:
            executor = _EXECUTORS[stage]
        else:
            known = ", ".join([*_EXECUTORS, *_CHANGES])
            raise DiagError(
                f"diag cannot write a script for the backend {stage}, only for {known}. To reproduce one operator, "
                "use --operator."
            )
    return f"\n\ndef backend_{number}(model):\n" + "".join(f"    {line}\n" for line in (*changes, f"return {executor}"))


def uses_thunder(runs: list[Run]) -> bool:
    return any("thunder" in (run.backend or run.name) for run in runs)


def thunder_repairs_module() -> str:
    """The very code that repaired Thunder in the run. It is read as text, since it imports torch."""
    hooks = Path(__file__).parents[1] / "recording" / "hooks"
    repairs, patching = ((hooks / name).read_text(encoding="utf-8") for name in ("thunder_repairs.py", "patching.py"))
    needed = patching[patching.index("_ABSENT =") : patching.index("\n\ndef wrap(")]
    return repairs.replace(_OUR_IMPORT, needed + "\n")


def hub_model(name: str, run: Run) -> str:
    names = run.environment.get("input names", "").split()
    shapes = re.findall(r"(\w+)(\[[\d, ]*\])", run.environment.get("inputs", ""))
    if not names or len(names) != len(shapes) or run.options.get("padded") or run.options.get("task") == "generate":
        raise DiagError(
            "diag can reproduce a hub model only from a forward or training run without --padded. For this run, use "
            "--operator."
        )
    if run.options.get("trust_remote_code"):
        raise DiagError(
            "A model that needs --trust-remote-code cannot be rebuilt from its config. For this run, use --operator."
        )
    inputs = {key: (dtype, json.loads(shape)) for key, (dtype, shape) in zip(names, shapes, strict=True)}
    return _HUB_MODEL.format(name=name, kind=run.environment["model"], inputs=inputs)


def _constants(run: Run, reported_us: dict[str, float], cycle: int) -> str:
    return f"\nDEVICE = {run.accelerator or 'cpu'!r}\nCYCLE = {cycle}\nREPORTED_US = {reported_us!r}\n"


def _dtype(name: object) -> str:
    if not re.fullmatch(r"b?float(16|32|64)", str(name)):
        raise DiagError(f"diag cannot make inputs of the dtype {name!r}.")
    return f"torch.{name}"


def model_script(runs: list[Run]) -> str:
    first = runs[0]
    options = [f"{key!r}: {first.options[key]!r}" for key in ("batch_size", "seq_len") if first.options.get(key)]
    options += [f"'dtype': {_dtype(first.options['dtype'])}"] if first.options.get("dtype") else []
    listed = ", ".join([*options, "'device': DEVICE"])
    functions = "".join(_function_for(number, run.backend or run.name) for number, run in enumerate(runs, 1))
    backends = ", ".join(f"{run.name!r}: backend_{number}" for number, run in enumerate(runs, 1))
    casts = "".join(
        {f"AUTOCAST = {_dtype(run.environment['autocast'])}\n" for run in runs if "autocast" in run.environment}
    )
    tf32 = 'torch.set_float32_matmul_precision("high")\n' if first.environment.get("tf32") == "on" else ""
    threads = first.environment.get("threads", "")
    return (
        _MODEL_IMPORTS
        + "import thunder_repairs\n" * uses_thunder(runs)
        + _constants(first, {run.name: round(run.time_us() or 0, 1) for run in runs}, first.cycle)
        + f"SEED = {first.options.get('seed', 0)!r}\nTRAINS = {first.options.get('task') == 'train'}\n"
        + f"OPTIONS = {{{listed}}}\n{casts}{tf32}"
        + (f"torch.set_num_threads({int(threads)})\n" if threads.isdecimal() else "")
        + _THUNDER * uses_thunder(runs)
        + f"{functions}\n\nBACKENDS = {{{backends}}}\n"
        + _TIMING
        + _MODEL
    )


def operator_script(run: Run, row: OperatorShape) -> str:
    shapes, short = [shape for shape in row.shapes if shape], row.name.removeprefix("aten::")
    if _ATTENTION.fullmatch(row.name):
        function, shapes = "torch.nn.functional.scaled_dot_product_attention", shapes[:3]
    elif _ONLY_TENSORS.fullmatch(row.name):
        function = f"torch.ops.aten.{short}"
    else:
        raise DiagError(
            f"{row.name} cannot be rebuilt from its input shapes alone. --operator supports matrix products, "
            "attention and simple arithmetic."
        )
    scalar = ", 2.0" if len(shapes) == 1 and short in ("add", "sub", "mul", "div") else ""
    return (
        "import statistics\nimport time\n\nimport torch\n"
        + _constants(run, {row.name: round(row.kernel_us / row.count, 1)}, 1)
        + _TIMING
        + f"\ninputs = [torch.randn(shape, dtype={_dtype(row.dtype)}, device=DEVICE) for shape in {shapes!r}]\n"
        + f"compare({{{row.name!r}: lambda: {function}(*inputs{scalar})}})\n"
    )
