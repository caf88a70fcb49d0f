"""Everything that needs a GPU: `make gpu-check`. It needs no network. Runs are kept in $DIAG_GPU_RUNS or gpu-check."""

import os
import shutil
from pathlib import Path

import pytest
import torch

import diag
from tests.support import faults
from tests.support.handmade import codes, only
from tests.support.running import FAULTS, ROOT, SAMPLES, cli, marked_line, write

pytestmark = pytest.mark.gpu
KEPT = Path(os.environ.get("DIAG_GPU_RUNS") or ROOT / "gpu-check")
MLP = SAMPLES / "mlp.py"


@pytest.fixture
def out(request):
    if not torch.cuda.is_available():
        pytest.fail("torch sees no CUDA device")
    folder = KEPT / request.node.name.removeprefix("test_").replace("[", "-").rstrip("]")
    shutil.rmtree(folder, ignore_errors=True)
    return folder


def profile(target, backends, out, **options):
    runs = diag.profile(target, backends=backends, out=out, rounds=6, **options).runs
    for run in runs:
        if run.status == "unavailable":
            pytest.skip(run.error)
    return runs


def test_eager_is_attributed_and_our_syncs_are_not_reported(out):
    (run,) = profile(MLP, "eager", out, sync="step")
    assert min(run.step.kernel_us, run.step.launch_us, run.step.host_us, run.peak_memory_bytes) > 0
    assert sum(run.step.parts().values()) + run.step.residual_us == pytest.approx(run.timing.median_us)
    assert not {"host-sync", "incomplete-trace"} & set(codes(run))
    assert "cuda-graphs" in [prediction.change for prediction in run.predictions]


@pytest.mark.parametrize("task", ["forward", "train"])
@pytest.mark.parametrize("backend", ["reduce-overhead", "cudagraph"])
def test_graphs_replay_and_match(backend, task, out):
    run = profile(MLP, f"eager,{backend}", out, task=task)[1]
    assert (run.error, run.outputs.status) == (None, "match")
    assert run.cuda_graphs.launches >= 1
    assert run.cuda_graphs.hit_rate in (1, None)
    assert not [code for code in codes(run) if code.startswith("cudagraph") and code != "cudagraph-partial"]


@pytest.mark.parametrize(
    "backend", ["max-autotune", "thunder", "thunder-cudagraph", "aoti", "tensorrt", "onnxruntime", "int4", "fp8"]
)
def test_each_backend_does_something_and_matches(backend, out):
    run = profile(MLP, f"eager,{backend}", out, dtype="bfloat16" if backend in ("int4", "fp8") else None)[1]
    assert (run.error, run.outputs.status) == (None, "match")
    assert run.step.kernel_us > 0
    assert "backend-no-effect" not in codes(run)


@pytest.mark.parametrize("name", faults.CUDA_GRAPHS)
def test_the_gpu_shows_the_fault_that_check_predicts(name, out):
    found = only(profile(FAULTS / f"{name}.py", "reduce-overhead", out)[0], faults.CUDA_GRAPHS[name])
    assert (found.basis, found.line) == ("observed", marked_line(FAULTS / f"{name}.py"))


@pytest.mark.parametrize("name", faults.CUDA_GRAPHS)
def test_the_fix_replays(name, out):
    (run,) = profile(FAULTS / f"{name}_fixed.py", "reduce-overhead", out)
    assert run.cuda_graphs.hit_rate == 1
    assert faults.CUDA_GRAPHS[name] not in codes(run)


def test_a_sync_is_found_at_its_line(out):
    (run,) = profile(FAULTS / "host_sync.py", "eager", out)
    assert only(run, "host-sync").line == marked_line(FAULTS / "host_sync.py")


def test_a_script_is_split_into_phases(out):
    code = """
        import torch
        model = torch.nn.Linear(512, 512).cuda()
        optimizer = torch.optim.Adam(model.parameters())
        for x in torch.utils.data.DataLoader(torch.randn(4096, 512), 64):
            model(x.cuda()).sum().backward()
            optimizer.step()
    """
    cli("run", "--out", out, write("train.py", code))
    (run,) = diag.load(out).runs
    assert min(run.step.kernel_us, *(run.step.phases_us[name] for name in ("forward", "backward", "optimizer"))) > 0


def test_nsys_records_the_kernels_inside_graphs(out, nsys):
    cli("nsys", MLP, "--backends", "cudagraph", "--out", out)
    assert diag.load(out).runs[0].cuda_graphs.kernel_share > 0.5
