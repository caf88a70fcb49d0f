"""`diag profile` on real workers."""

import gzip
import json
import re
import shutil
from pathlib import Path

import pytest

import diag
from tests.support.handmade import codes, only
from tests.support.running import SAMPLES, TINY, cli, cli_json, write

pytestmark = pytest.mark.slow
QUICK = {"rounds": 6, "device": "cpu"}


@pytest.fixture(scope="module")
def mlp(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mlp") / "run"
    backends = "eager,thunder,compile,eager,thunderfx"
    done = cli("profile", SAMPLES / "mlp.py", "--backends", backends, "--device", "cpu", "--rounds", 6, "--out", folder)
    return done, diag.load(folder), folder


def test_every_backend_is_timed_traced_and_checked(mlp):
    results = mlp[1]
    assert [run.name for run in results.runs] == ["eager", "thunder", "compile", "eager#2", "thunderfx"]
    assert [run.outputs.status for run in results.runs] == ["baseline"] + ["match"] * 4
    for run in results.runs:
        assert sum(run.step.parts().values()) + run.step.residual_us == pytest.approx(run.timing.median_us)
        assert run.timing.ci_us[0] <= run.timing.median_us <= run.timing.ci_us[1]
        assert min(run.timing.first_call_us, run.peak_memory_bytes) > 0
        assert (run.step.launch_us, len(run.timing.rounds_us), "torch" in run.environment) == (0, 6, True)
        assert not {"not-compiled", "backend-no-effect", "graph-break", "recompile"} & set(codes(run))
    for comparison in results.comparisons:
        assert sum(cause.delta_us for cause in comparison.causes) == pytest.approx(comparison.delta_us)


def test_what_would_be_blank_is_labelled(mlp):
    eager, thunder, compiled, _, thunderfx = mlp[1].runs
    assert eager.step.host.guards_us == 0
    assert min(run.step.host.guards_us for run in (thunder, compiled, thunderfx)) > 0
    assert any(row.name.startswith("cpp_fused") for row in compiled.kernels)
    assert compiled.timing.compile_cache in ("cold", "warm")
    assert "Linear" in [row.name for row in eager.modules]


def test_thunders_prologue_is_described_and_its_repairs_stay_in_its_worker(mlp):
    eager, thunder = mlp[1].runs[:2]
    assert thunder.guards.startswith("Thunder's prologue checks")
    assert "torch" in thunder.environment["thunder executors"]
    assert (eager.repairs, "thunder" in eager.environment) == ([], False)


def test_the_terminal_report_leads_with_the_verdict_and_keeps_noise_in_the_log(mlp):
    done, _, folder = mlp
    assert re.match(
        r"\S+ is [\d.]+x (faster|slower) than eager \(|diag cannot tell whether|.* as fast as eager", done.stdout
    )
    assert re.search(r"Use (eager|thunder|compile)", " ".join(done.stdout.split()))
    assert max(len(line) for line in done.stdout.splitlines() if not line.startswith("Report:")) <= 80
    assert "compile: in the first call" in done.stderr
    assert all(line.startswith("[") for line in done.stderr.splitlines())
    assert len(list(folder.glob("runs/*/worker.log"))) == 5


def test_the_trace_has_our_ranges_and_no_stacks(mlp):
    _, results, folder = mlp
    events = json.loads(gzip.decompress((folder / results.runs[1].trace).read_bytes()))["traceEvents"]
    assert {"diag.step", "diag.backend:thunder", "diag.phase:trace", "thunder.prologue"} <= {e["name"] for e in events}
    assert not any(event.get("cat") == "python_function" for event in events)


def test_a_moved_run_is_diagnosed_again_with_the_same_result(mlp):
    again = diag.analyze(shutil.copytree(mlp[2], "moved"))
    assert [(run.step, run.findings) for run in again.runs] == [(run.step, run.findings) for run in mlp[1].runs]
    assert {comparison.verdict for comparison in diag.compare(mlp[2], "moved").comparisons} == {"same"}


def test_timed_steps_run_with_no_profiler_and_never_at_the_same_time():
    write(
        "spy.py",
        """
        import os, sys, time, torch
        log = open("calls", "a", buffering=1)
        inputs = torch.ones(1)
        def model(x):
            began = time.monotonic()
            time.sleep(0.004)
            watched = torch.autograd._profiler_enabled() or sys.gettrace() or sys.getprofile()
            print(os.getpid(), began, time.monotonic(), int(bool(watched)), file=log)
            return x + 1
        """,
    )
    results = diag.profile("spy.py", backends="eager,eager", **QUICK)
    calls = [tuple(map(float, line.split())) for line in Path("calls").read_text().splitlines()]
    plain = calls[: next(number for number, call in enumerate(calls) if call[3])]
    assert all(a[2] <= b[1] for a, b in zip(calls, calls[1:], strict=False))
    assert sum(a[0] != b[0] for a, b in zip(plain, plain[1:], strict=False)) >= 6, "they take turns before any tracing"
    assert (results.runs[0].bound, results.runs[0].lines[0].name) == ("host", f"{Path('spy.py').resolve()}:7")
    assert "host-bound" in codes(results.runs[0])


def test_training_is_compared_from_the_same_weights_and_split_into_phases():
    results = diag.profile(write("tiny.py", TINY), backends="eager,compile:aot_eager", task="train", **QUICK)
    assert results.runs[1].outputs.status == "match"
    assert min(results.runs[0].step.phases_us[phase] for phase in ("forward", "backward", "optimizer")) > 0


def test_wrong_outputs_and_idle_backends_are_found_and_gate():
    write("mine.py", "def wrong(model):\n    return lambda x: model(x) * 1.1\ndef idle(model):\n    return model\n")
    words = ("--backends", "eager,mine.py:wrong,mine.py:idle", "--schedule", "sequential", "--sync", "step")
    runs = cli_json("profile", write("tiny.py", TINY), *words, "--rounds", 2, "--fail-on", "output-mismatch", status=1)
    found = [
        {finding["code"] for finding in run["findings"]} - {"cpu-contention", "noisy-timing", "host-bound"}
        for run in runs["runs"]
    ]
    assert [names - {"slower-kernel"} for names in found] == [set(), {"output-mismatch"}, {"backend-no-effect"}]
    assert runs["runs"][1]["outputs"]["relative_error"] == pytest.approx(0.1, rel=0.01)


def test_a_step_that_draws_random_numbers_is_not_comparable():
    write("noisy.py", "import torch\ninputs = torch.ones(4)\nmodel = lambda x: x + torch.rand(4)\n")
    run = diag.profile("noisy.py", backends="eager,compile:eager", **QUICK).runs[1]
    assert (run.outputs.status, "output-mismatch" in codes(run)) == ("not comparable", False)


def test_a_break_has_its_line_and_cost_even_with_a_warm_cache_and_graphs_are_predicted(monkeypatch, tmp_path):
    code = (SAMPLES / "faults/graph_break.py").read_text() + "\ndef step(model, x):\n    return model(x)\n"
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    first, again, second = diag.profile(
        write("both.py", code), backends="compile,compile,reduce-overhead", **QUICK
    ).runs
    assert (first.timing.compile_cache, again.timing.compile_cache) == ("cold", "warm")
    assert only(second, "cudagraph-pending-backward").basis == "predicted"
    for run in (first, again, second):
        found = only(run, "graph-break")
        assert (found.source.split("  #")[0], found.per_step, found.cost_us > 0) == ("if x.sum() > 0:", 1, True)
    assert only(second, "cudagraph-pending-backward").basis == "predicted"
    assert not any(code.startswith("cudagraph") for code in codes(first))
    assert "cudagraph-skipped" not in codes(second)
    assert any("No CUDA graph ran" in note for note in second.notes)


def test_recompiles_inside_the_timed_steps_have_a_cost():
    code = """
        import torch
        torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 10_000
        inputs, calls = torch.ones(4), [0]
        def model(x, name):
            return x + len(name)
        def step(model, x):
            calls[0] += 1
            return model(x, str(calls[0]))
    """
    found = only(diag.profile(write("again.py", code), backends="compile:eager", **QUICK).runs[0], "recompile")
    assert "inside the timed steps" in found.message
    assert (found.per_step, found.cost_us > 0) == (1, True)


def test_thunders_cache_misses_and_splits_have_their_reasons():
    code = """
        import torch
        class Net(torch.nn.Module):
            def forward(self, x):
                return torch.sinc(x + 1).relu()
        model = Net()
        def get_inputs():
            yield from (torch.ones(2), torch.ones(3))
    """
    jitted, split = diag.profile(write("shapes.py", code), backends="thunder,thunderfx", **QUICK).runs
    assert "(3,)" in only(jitted, "thunder-cache-miss").message
    assert (only(split, "thunder-split").line, "sinc" in only(split, "thunder-split").message) == (5, True)


def test_a_transformers_vit_under_thunder_names_the_prologue():
    two_layers = (SAMPLES / "vit.py").read_text().replace("num_hidden_layers=12", "num_hidden_layers=2, image_size=32")
    results = diag.profile(write("vit.py", two_layers.replace("224", "32")), backends="eager,thunder", **QUICK)
    assert results.runs[1].outputs.status == "match"
    assert "Thunder's prologue checks" in str(results)
