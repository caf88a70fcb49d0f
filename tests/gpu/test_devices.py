"""Work that is not on GPU 0, or not on one GPU."""

import pytest

import diag
from tests.gpu.helpers import profile
from tests.support.running import cli, write

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("two_gpus")]
SPLIT = """
    import torch
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = torch.nn.Linear(8, 2048).to("cuda:0"), torch.nn.Linear(2048, 2048).to("cuda:1")
        def forward(self, x):
            return self.second(self.first(x).to("cuda:1"))
    inputs = torch.randn(4096, 8)
"""
WEIGHT_BYTES = 2048 * 2048 * 4


@pytest.fixture(autouse=True)
def slow_kernels(monkeypatch):
    """A step that the host does not wait for would then look far shorter than its kernels."""
    monkeypatch.setenv("DIAG_SIMULATOR_KERNEL_NS", "2000000")


def assert_measured_on_its_own_gpu(run):
    assert run.error is None
    assert run.timing.median_us > 0.8 * run.step.kernel_us > 0
    assert run.peak_memory_bytes > WEIGHT_BYTES


def test_a_script_on_the_second_gpu_is_timed_there(out):
    code = """
        import torch
        model, x = torch.nn.Linear(2048, 2048).to("cuda:1"), torch.randn(4096, 2048, device="cuda:1")
        with torch.no_grad():
            for _ in range(40):
                model(x)
    """
    cli("run", "--out", out, write("second.py", code))
    assert_measured_on_its_own_gpu(diag.load(out).runs[0])


def test_a_model_that_chose_the_second_gpu_stays_there(out):
    code = """
        import torch
        model, inputs = torch.nn.Linear(2048, 2048).to("cuda:1"), torch.randn(4096, 2048)
        def step(model, x):
            assert (model.weight.device.index, x.device.index) == (1, 1)
            return model(x)
    """
    assert_measured_on_its_own_gpu(profile(write("second.py", code), "eager", out)[0])


def test_a_model_split_by_hand_stays_split_and_both_gpus_count(out):
    (run,) = profile(write("split.py", SPLIT), "eager", out)
    assert_measured_on_its_own_gpu(run)
    assert run.counts.kernels >= 2
    assert "The model is split over cuda:0, cuda:1, so diag did not move it." in run.notes


def test_a_device_that_would_undo_the_split_is_refused(out):
    with pytest.raises(diag.DiagError, match="split over cuda:0, cuda:1"):
        profile(write("split.py", SPLIT), "eager", out, device="cuda:1")
