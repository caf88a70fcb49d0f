"""What goes wrong only on a CUDA device."""

import pytest
import torch

import diag
from tests.gpu.helpers import MLP, profile
from tests.support.running import cli_json, write
from tests.support.simulated import ON_SIMULATOR

pytestmark = pytest.mark.gpu
only_simulated = pytest.mark.skipif(not ON_SIMULATOR, reason="a test may not change a real GPU's mode")


def test_a_backend_that_breaks_the_context_is_not_blamed_on_the_model(out):
    code = f"""
        import ctypes, torch
        def breaking(model):
            def forward(x):
                if {ON_SIMULATOR}:
                    ctypes.CDLL(None).diag_simulator_fail_assertion()
                return x[torch.full((1,), 10**6, device=x.device)].sum().item()
            return forward
    """
    (run,) = profile(MLP, f"{write('backend.py', code)}:breaking", out)
    assert run.status == "failed"
    assert "device-side assert" in run.error
    assert "cannot tell whether the model fails without the backend" in run.error


def test_a_failed_capture_names_the_offending_line(out):
    code = """
        import torch
        class Model(torch.nn.Module):
            def forward(self, x):
                return x * x.sum().item()
        inputs = torch.ones(4, 4)
    """
    (run,) = profile(write("reads.py", code), "cudagraph", out)
    assert run.error.startswith("reads.py:5: ")
    assert "A CUDA graph cannot capture this line" in run.error


@only_simulated
def test_on_an_exclusive_gpu_the_backends_run_one_at_a_time(out, monkeypatch, tmp_path):
    monkeypatch.setenv("DIAG_SIMULATOR_EXCLUSIVE", str(tmp_path / "lock"))
    results = diag.profile(MLP, backends="eager,eager", rounds=2, out=out)
    assert [run.status for run in results.runs] == ["ok", "ok"]
    assert "accepts only one process" in results.notes[0]


def test_doctor_launches_a_kernel():
    checks = {check["name"]: check for check in cli_json("doctor")["checks"]}
    assert (checks["GPU"]["ok"], checks["GPU"]["detail"].endswith("ran a kernel")) == (True, True)
    assert "nvfuser-cu" not in checks["thunder"]["detail"]


@only_simulated
def test_doctor_notices_a_busy_gpu_and_missing_compilers(monkeypatch, tmp_path):
    import fcntl

    for name, value in {"DIAG_SIMULATOR_EXCLUSIVE": tmp_path / "lock", "CC": "/no/cc"}.items():
        monkeypatch.setenv(name, str(value))
    with (tmp_path / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        checks = {check["name"]: check for check in cli_json("doctor")["checks"]}
    assert (checks["GPU"]["ok"], "busy or unavailable" in checks["GPU"]["detail"]) == (False, True)
    assert (checks["compile"]["ok"], "C compiler, for Triton" in checks["compile"]["detail"]) == (False, True)


def test_aoti_asks_for_a_toolkit(monkeypatch, tmp_path):
    from diag.recording.backends import aoti

    monkeypatch.setattr("torch.utils.cpp_extension.CUDA_HOME", str(tmp_path))
    with pytest.raises(diag.DiagError, match="needs the CUDA toolkit"):
        aoti.require(torch.device("cuda"), "aoti")
