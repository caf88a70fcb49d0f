"""These tests serve `make gpu-check` on a real GPU and `make test-cuda` on the simulated one. They need no network."""

import os
import shutil
from pathlib import Path

import pytest

from tests.support.running import ROOT
from tests.support.simulated import ON_SIMULATOR


@pytest.fixture(autouse=True)
def cuda():
    import torch

    if not torch.cuda.is_available():
        pytest.fail("torch sees no CUDA device. Without a GPU, use `make test-cuda`")
    return torch.cuda


@pytest.fixture
def out(request, tmp_path):
    """Runs on real hardware are rare, so they are kept: in $DIAG_GPU_RUNS, or gpu-check/."""
    kept = Path(os.environ.get("DIAG_GPU_RUNS") or (tmp_path if ON_SIMULATOR else ROOT / "gpu-check"))
    folder = kept / request.node.name.removeprefix("test_").replace("[", "-").rstrip("]")
    shutil.rmtree(folder, ignore_errors=True)
    return folder


@pytest.fixture
def two_gpus(cuda):
    if cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")
