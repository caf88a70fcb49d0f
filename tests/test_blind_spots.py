"""Silence must mean clean: what could not be looked for is said, and no gate passes on it."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import diag
from diag import store
from diag.diagnose.folder import diagnose_folder
from diag.diagnose.run import diagnose_run
from diag.rules.catalogue import CATALOGUE
from tests.support.handmade import Trace, codes, evidence_with, gpu_bound, host_bound, only
from tests.support.running import DIAG, cli, write

BREAKS = """
    import torch
    inputs = torch.ones(4)
    def model(x):
        x = x.sin()
        if x.sum() > 0:
            x = x + 1
        return x.cos()
"""


def blind_to(run):
    return {code for spot in run.blind_spots for code in spot.codes}


def cpu_steps(work="aten::mm", read_us=1):
    trace = Trace()
    for step in range(6):
        start = step * 1000
        trace.step(step, start, 1000).host(work, start, 50).host("aten::_local_scalar_dense", start + 60, read_us)
    return trace


@pytest.mark.parametrize(
    ("trace", "code", "status"),
    [
        (gpu_bound(), "recompile", 3),
        (gpu_bound(), "graph-break", 3),
        (gpu_bound(), "cudagraph-mutated-input", 3),
        (gpu_bound(), "straggler-rank", 3),
        (gpu_bound(), "slower-kernel", 3),
        (gpu_bound(), "host-sync,launch-bound", 0),
        (cpu_steps(), "host-sync", 3),
        (cpu_steps(), "dataloader-stall", 0),
        (host_bound(), "recompile,host-bound", 1),
    ],
)
def test_a_gate_passes_only_on_what_the_trace_could_show(trace, code, status):
    done = cli("analyze", trace.write(Path("trace.json")), "--fail-on", code, status=status)
    assert ("could not be judged" in done.stderr) == (status != 0)


def test_with_no_evidence_at_all_no_rule_passes():
    assert blind_to(diagnose_run(evidence_with(name="nothing"), None)) == set(CATALOGUE)


def test_many_traces_are_not_cleared_of_a_straggler_that_nobody_looked_for():
    Path("logs").mkdir()
    for number in range(6):
        gpu_bound().write(Path(f"logs/experiment{number}.json"))
    assert " ".join(str(diag.analyze("logs")).partition("\n\n")[0].split()).endswith("The 6 runs take the same time.")


@pytest.mark.parametrize(
    "trace",
    [cpu_steps("aten::_mps_convolution"), cpu_steps("aten::linear", read_us=900), cpu_steps()],
    ids=["its operators", "waiting reads", "its memory"],
)
def test_a_device_whose_work_is_not_in_the_trace_gets_no_host_verdict(trace, request):
    if request.node.callspec.id == "its memory":
        event = {"ph": "i", "cat": "cpu_instant_event", "name": "[memory]", "ts": 5, "args": {"Device Type": 13}}
        trace.events.append(event)
    run = trace.run()
    assert (run.bound, codes(run), run.predictions) == ("unknown", ["incomplete-trace"], [])
    assert "host-bound" in blind_to(run)


def test_a_cpu_run_is_still_a_cpu_run():
    assert codes(cpu_steps().run()) == ["host-bound"]


def test_an_intel_gpu_is_read_and_not_advised_to_use_cuda():
    trace = host_bound()
    for event in trace.events:
        if event["cat"] == "cuda_runtime":
            event |= {"cat": "xpu_runtime", "name": "urEnqueueKernelLaunch"}
        event["args"].pop("stream", None)
    run = trace.run()
    assert (run.accelerator, run.step.parts()) == ("xpu", host_bound().run().step.parts())
    assert "CUDA" not in only(run, "host-bound").fix
    assert run.predictions == []


def test_unknown_categories_are_named():
    run = gpu_bound().host("conv", 10, 5, "npu_op").host("conv", 20, 5, "npu_op").run()
    assert run.warnings == ["diag does not know these categories of events, and left them out: npu_op (2)."]


@pytest.mark.parametrize(("gate", "status"), [("launch-bound", 0), ("host-bound", 1)])
def test_a_closed_pipe_changes_no_status(gate, status):
    reading, writing = os.pipe()
    os.close(reading)
    command = [*DIAG, "analyze", host_bound().write(Path("trace.json")), "--fail-on", gate]
    assert subprocess.run(command, stdout=writing, stderr=writing).returncode == status
    assert subprocess.run([*DIAG, "explain"], stdout=writing).returncode == 0
    os.close(writing)


def test_a_fault_of_ours_is_not_a_tripped_gate():
    code = "import diag.rules.catalogue as rules, diag.cli.main as cli; rules.CATALOGUE = None; cli.main()"
    assert subprocess.run([sys.executable, "-c", code, "explain"], capture_output=True).returncode == 70


@pytest.mark.slow
@pytest.mark.probes
@pytest.mark.parametrize(
    "silence",
    [
        "import logging; logging.disable()",
        "import logging, logging.config; logging.config.dictConfig({'version': 1})",
        "import logging, torch; torch._logging.set_logs(all=logging.CRITICAL)",
    ],
)
def test_breaks_are_seen_whatever_the_user_does_to_logging(silence):
    (run,) = diag.check(write("model.py", silence + textwrap.dedent(BREAKS))).runs
    assert only(run, "graph-break").line == 6


@pytest.mark.slow
@pytest.mark.probes
def test_a_reworded_message_makes_the_probe_blind_and_the_gate_unjudged():
    reworded = "import logging; logging.LogRecord.getMessage = lambda record: 'something new'"
    done = cli("check", write("model.py", reworded + textwrap.dedent(BREAKS)), "--fail-on", "graph-break", status=3)
    assert "\n! diag cannot see graph breaks here" in done.stdout.partition("\n\n")[0]


@pytest.mark.slow
def test_check_on_a_cpu_admits_what_it_cannot_judge():
    code = """
        import torch
        device = "cuda" if torch.cuda.is_available() else "cpu"
        inputs = torch.ones(3)
        def model(x):
            with torch.autocast("cuda", torch.bfloat16):
                return x + torch.arange(3, device=device)
    """
    results = diag.check(write("model.py", code))
    (run,) = results.runs
    assert (run.findings, "cudagraph-cpu-tensor" in blind_to(run)) == ([], True)
    assert "autocast on cuda, which has no effect on a CPU" in run.warnings[0]


@pytest.mark.slow
def test_a_tensor_made_without_a_device_and_then_moved_is_predicted():
    code = "import torch\ninputs = torch.ones(3)\nmodel = lambda x: x + torch.arange(3).to(x.device)\n"
    assert only(diag.check(write("model.py", code)).runs[0], "cudagraph-cpu-tensor").line == 3


def test_a_blind_probe_in_evidence_of_the_first_release_is_still_a_blind_spot():
    words = "diag cannot see recompiles with these library versions (AttributeError: x), so silence proves nothing."
    Path("run/runs/script").mkdir(parents=True)
    store.save(Path("run/run.json"), {"command": "run", "target": "train.py", "created": ""})
    store.save(Path("run/runs/script/evidence.json"), {"name": "train.py", "device": "CPU", "warnings": [words]})
    (run,) = diagnose_folder(Path("run")).runs
    assert ("recompile" in blind_to(run), "graph-break" in blind_to(run)) == (True, False)
