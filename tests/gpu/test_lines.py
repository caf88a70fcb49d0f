"""Work on a CUDA device is found at the user's line."""

import pytest

import diag
from tests.gpu.helpers import profile
from tests.support.handmade import only
from tests.support.running import FAULTS, marked_line, write

pytestmark = pytest.mark.gpu


@pytest.mark.alone
def test_a_sync_at_the_end_of_a_step_has_its_line(out, monkeypatch):
    monkeypatch.setenv("DIAG_SIMULATOR_KERNEL_NS", "30000")  # so that there is something to wait for
    (run,) = profile(FAULTS / "host_sync.py", "eager", out)
    found = only(run, "host-sync")
    assert (found.line, found.per_step) == (marked_line(FAULTS / "host_sync.py"), 1)


def test_check_on_a_gpu_reports_syncs(out):
    (run,) = diag.check(FAULTS / "host_sync.py", device="cuda", out=out).runs
    found = only(run, "host-sync")
    assert (found.basis, found.line) == ("observed", marked_line(FAULTS / "host_sync.py"))


@pytest.mark.probes
def test_backward_kernels_are_at_the_lines_of_their_forward(out):
    code = """
        import torch
        model, inputs = torch.nn.ModuleList(torch.nn.Linear(256, 256) for _ in range(2)), torch.randn(64, 256)
        def step(model, x):
            x = model[0](x).relu()
            loss = model[1](x).sum()
            loss.backward()
            model.zero_grad()
    """
    (run,) = profile(write("train.py", code), "eager", out)
    launches = {int(row.name.rpartition(":")[2]): row.launches for row in run.lines}
    assert sum(launches.values()) == run.counts.launches
    assert min(launches[5], launches[6]) >= 5  # two forward, and the rest backward
