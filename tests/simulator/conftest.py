"""These tests start from a machine with torch's CUDA build and no GPU, as a user of --simulate does."""

import os

import pytest

from tests.support.simulated import without_simulator


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    for name in os.environ.keys() - without_simulator(os.environ).keys():
        monkeypatch.delenv(name)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
