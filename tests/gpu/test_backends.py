"""Each backend on a CUDA device, through its own worker."""

from unittest.mock import ANY

import pytest

import diag
from tests.gpu.helpers import MLP, assert_outputs_match, needs_real_kernels, profile
from tests.support.handmade import codes
from tests.support.running import SAMPLES, cli, missing, write
from tests.support.simulated import ON_SIMULATOR

pytestmark = pytest.mark.gpu
LLAMA = f"hf:{SAMPLES}/configs/llama"


@pytest.mark.alone
@pytest.mark.probes
def test_eager_is_attributed_and_our_syncs_are_not_reported(out):
    (run,) = profile(MLP, "eager", out, sync="step")
    assert min(run.step.kernel_us, run.step.launch_us, run.step.host_us, run.peak_memory_bytes) > 0
    assert sum(run.step.parts().values()) + run.step.residual_us == pytest.approx(run.timing.median_us)
    assert not {"host-sync", "incomplete-trace"} & set(codes(run))
    assert (run.counts.syncs, run.transfers) == (0, [])
    assert "cuda-graphs" in [prediction.change for prediction in run.predictions], run.prediction_note


@pytest.mark.parametrize("task", ["forward", "train"])
def test_graphs_replay_and_match_and_are_not_advised_again(task, out):
    _, managed, manual = profile(MLP, "eager,reduce-overhead,cudagraph", out, task=task)
    assert (managed.cuda_graphs.hit_rate, manual.cuda_graphs.hit_rate) == (1, None)
    for run in (managed, manual):
        assert_outputs_match(run)
        assert run.cuda_graphs.launches == {"forward": 1, "train": 2}[task]
        outside = ["cudagraph-partial"] if task == "train" else []  # the loss and the optimizer
        assert [code for code in codes(run) if code.startswith("cudagraph")] == outside
        advice = " ".join([*(p.advice for p in run.predictions), *(finding.fix for finding in run.findings)])
        assert "replay the step" not in advice.lower()
        assert "use cuda graphs" not in advice.lower()


@pytest.mark.probes
def test_plain_compile_on_a_cold_cache_has_no_graph_finding(out):
    (run,) = profile(MLP, "compile", out, cold_cache=True)
    assert run.timing.compile_cache == "cold"
    assert [code for code in codes(run) if code.startswith("cudagraph")] == []


def test_first_calls_are_comparable_beside_a_graph_backend(out):
    assert [run.timing.compile_cache for run in profile(MLP, "compile,reduce-overhead", out)] == ["off", "off"]


@pytest.mark.parametrize(
    "backend",
    [
        *("max-autotune", "thunder", "thunder-cudagraph", "fp8"),
        # These bring kernels or a CUDA runtime of their own.
        *(pytest.param(name, marks=needs_real_kernels) for name in ("aoti", "tensorrt", "onnxruntime", "int4")),
    ],
)
def test_each_backend_does_something_and_matches(backend, out, monkeypatch):
    if ON_SIMULATOR:  # Triton's candidates take minutes to compile, and their times there mean nothing
        monkeypatch.setenv("TORCHINDUCTOR_MAX_AUTOTUNE_GEMM_BACKENDS", "ATEN")
    run = profile(MLP, f"eager,{backend}", out, dtype="bfloat16" if backend in ("int4", "fp8") else None)[1]
    assert_outputs_match(run)
    assert run.step.kernel_us > 0
    assert "backend-no-effect" not in codes(run)


def test_manual_capture_under_autocast_casts_the_weights_inside_the_graph(out):
    code = """
        import torch
        model, inputs = torch.nn.Linear(64, 64), torch.randn(8, 64)
        def step(model, x):
            with torch.no_grad(), torch.autocast("cuda", torch.float16):
                return model(x)
    """
    eager, graphed = profile(write("mixed.py", code), "eager,cudagraph", out)
    assert_outputs_match(graphed)
    assert graphed.counts.kernels == eager.counts.kernels >= 4  # three casts and the product


def test_generate_with_a_static_cache_replays_its_decoding(out):
    options = {"task": "generate", "static_cache": True, "random_weights": True, "new_tokens": 4, "seq_len": 8}
    (run,) = profile(LLAMA, "reduce-overhead", out, **options)
    assert (run.error, run.cuda_graphs.hit_rate, run.cuda_graphs.launches) == (None, 1, 3)
    assert not {"cudagraph-mutated-input", "cudagraph-rerecord", "cudagraph-output-overwritten"} & set(codes(run))


@needs_real_kernels
def test_nsys_records_the_kernels_inside_graphs(out, nsys):
    done = cli("nsys", MLP, "--backends", "cudagraph", "--out", out, status=ANY)
    if "QdstrmImporter" in done.stdout:
        missing("this nsys has no working importer, so it writes no report")
    assert done.returncode == 0, done.stdout + done.stderr
    assert diag.load(out).runs[0].cuda_graphs.kernel_share > 0.5
