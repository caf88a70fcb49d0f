import pytest

import diag
from tests.support.running import SAMPLES
from tests.support.simulated import ON_SIMULATOR

MLP = SAMPLES / "mlp.py"
needs_real_kernels = pytest.mark.skipif(ON_SIMULATOR, reason="it needs kernels that compute, or nsys")


def profile(target, backends, out, **options):
    runs = diag.profile(target, backends=backends, out=out, **{"rounds": 2} | options).runs
    for run in runs:
        if run.status == "unavailable" and not ON_SIMULATOR:
            pytest.skip(run.error)
    return runs


def assert_outputs_match(run):
    """On the simulator the check runs, and compares values that mean nothing."""
    assert run.error is None
    assert run.outputs.status == "match" or (ON_SIMULATOR and run.outputs.status != "baseline")
