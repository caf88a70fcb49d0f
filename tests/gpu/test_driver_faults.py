"""The faults of real drivers and profilers, as the simulated GPU imitates them."""

import pytest

import diag
from tests.gpu.helpers import MLP, profile
from tests.support.handmade import codes, only
from tests.support.running import cli, write
from tests.support.simulated import ON_SIMULATOR

pytestmark = pytest.mark.gpu
imitated = pytest.mark.skipif(not ON_SIMULATOR, reason="only the simulated GPU has faults to order")
COUNT_STARTS = "ctypes.CDLL(None).diag_simulator_profiler_starts()"
GRAPH = """
import ctypes, torch
x = torch.ones(999, 999, device="cuda")
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    for _ in range(10):
        x.sin_()
for _ in range(40):
    graph.replay()
    torch.cuda.synchronize()
"""
TRAINING = """
import torch
model = torch.nn.Linear(512, 512).to("{device}")
optimizer = torch.optim.SGD(model.parameters())
for _ in range(40):
    model(torch.ones(64, 512, device="{device}")).sum().backward()
    optimizer.step()
"""


@pytest.fixture
def run_with(out, monkeypatch):
    def run(code, faults, **variables):
        for name, value in {"DIAG_SIMULATOR_FAULTS": faults, **variables}.items():
            monkeypatch.setenv(name, value)
        printed = cli("run", "--out", out, write("script.py", code)).stdout
        return diag.load(out).runs[0], printed.partition("\n")[0]

    return run


@imitated
def test_a_worker_starts_the_profiler_twice_and_loses_no_kernel(out):
    counting = f"""{MLP.read_text()}
import ctypes
def step(model, inputs):
    open("starts", "w").write(str({COUNT_STARTS}))
    with torch.no_grad():
        return model(inputs)
"""
    (run,) = profile(write("counting.py", counting), "eager", out)
    with open("starts") as starts:
        assert (starts.read(), "incomplete-trace" in codes(run)) == ("2", False)
    products = sum(row.count for row in run.operator_shapes if row.name == "aten::addmm")
    assert products == sum(row.count for row in run.operators if row.name == "aten::linear") > 0


@imitated
def test_a_graphs_kernels_all_count_although_later_sessions_confuse_their_ids(run_with):
    run, starts = run_with(GRAPH + f"print({COUNT_STARTS})", "lost-kernels,graph-ids")
    assert (starts, run.counts.kernels, run.cuda_graphs.kernel_share) == ("2", 10, 1)
    assert "incomplete-trace" not in codes(run)
    assert any("layers and lines leave those kernels out" in note for note in run.notes)


@imitated
def test_dropped_kernels_do_not_make_a_busy_gpu_look_idle(run_with):
    run, _ = run_with(GRAPH, "dropped-graph-kernels", DIAG_SIMULATOR_KERNEL_NS="500000")
    assert "kernels are missing" in only(run, "incomplete-trace").message
    assert (run.bound, "host-bound" in codes(run)) == ("unknown", False)


@imitated
def test_a_late_clock_is_noticed(run_with):
    run, _ = run_with(GRAPH, "late-clock", DIAG_SIMULATOR_KERNEL_NS="50000")
    assert any("clock runs late" in note for note in run.notes)


@imitated
@pytest.mark.parametrize("version", ["torch.version.cuda = '12.4'", "torch.version.hip = '7.2.26015-fc0010cf6a'"])
def test_graphs_are_not_traced_with_a_toolkit_that_hangs_on_them(version, run_with):
    run, _ = run_with(GRAPH.replace("\nfor _ in range(40)", f"\n{version}\nfor _ in range(40)"), "graph-hang")
    assert (run.timing is not None, run.traced, "can hang" in run.warnings[0]) == (True, None, True)


@imitated
def test_tracing_ends_before_a_first_graph_is_captured_with_such_a_toolkit(run_with):
    early = TRAINING.format(device="cuda").replace("range(40)", "range(28)")
    run, _ = run_with(f"import torch\ntorch.version.cuda = '12.4'{early}{GRAPH}", "graph-hang")
    assert (run.traced.steps, "can hang" in run.warnings[0]) == (2, True)


@imitated
def test_no_sync_of_ours_waits_for_a_receive_that_is_posted_across_a_steps_end(run_with):
    code = """
        import torch, torch.distributed as dist
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        model, x = torch.nn.Linear(8, 8).cuda(), torch.ones(8, device="cuda")
        group = dist.group.WORLD
        for _ in range(40):
            group.recv([x], 0, 0)
            model(x)
            group.send([x], 0, 0)
        dist.destroy_process_group()
    """
    assert run_with(code, "posted-receive")[0].traced.steps == 5


@pytest.mark.usefixtures("two_gpus")
def test_a_gpu_that_the_script_does_not_use_gets_no_context(run_with):
    code = TRAINING.format(device="cuda:1") + "print(torch._C._cuda_hasPrimaryContext(0))"
    run, has_context = run_with(code, "")
    assert (has_context, run.step.kernel_us > 0) == ("False", True)


@pytest.mark.parametrize(
    "variable", [{"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}, {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}]
)
def test_another_allocator_is_still_a_gpu_job(variable, run_with):
    run, _ = run_with(TRAINING.format(device="cuda"), "", **variable)
    assert (run.error, run.on_gpu, run.step.kernel_us > 0) == (None, True, True)
    assert run.peak_memory_bytes != 0, "what was not counted is unknown"
