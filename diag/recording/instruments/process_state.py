"""Settings and limits of the process that slow every step."""

import os
import sys
import tracemalloc
from contextlib import suppress
from pathlib import Path

import torch

_QUOTA_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))  # cgroup 2, and cgroup 1


def debug_modes(on_gpu: bool) -> list[str]:
    def is_set(*variables: str) -> bool:
        return on_gpu and any(os.environ.get(variable, "0") not in ("", "0") for variable in variables)

    monitoring = getattr(sys, "monitoring", None)
    found = {
        "anomaly": torch.is_anomaly_enabled(),
        "launch-blocking": is_set("CUDA_LAUNCH_BLOCKING", "HIP_LAUNCH_BLOCKING"),
        "no-caching": is_set("PYTORCH_NO_CUDA_MEMORY_CACHING", "PYTORCH_NO_HIP_MEMORY_CACHING"),
        "deterministic": on_gpu and torch.are_deterministic_algorithms_enabled(),
        "tracer": sys.gettrace() or sys.getprofile() or (monitoring and monitoring.get_tool(monitoring.COVERAGE_ID)),
        "tracemalloc": tracemalloc.is_tracing(),
    }
    return [mode for mode, is_on in found.items() if is_on]


def usable_cores() -> float:
    """By affinity and by the container's quota, shared among the ranks on this machine."""
    cores: float = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    is_bound = cores < (os.cpu_count() or 1)
    for files in _QUOTA_FILES:
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join(Path("/sys/fs/cgroup", file).read_text() for file in files).split())
            cores = min(cores, quota / period) if quota > 0 else cores
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return cores / max(int(ranks), 1) if ranks.isdecimal() and not is_bound else cores


def runnable_us() -> float | None:
    """How long this thread has waited for a core so far. Only Linux says."""
    with suppress(OSError, ValueError, IndexError):
        return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e3
    return None
