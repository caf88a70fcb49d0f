"""The memory and cores that this process may use, which a container or a batch job can set below the machine's."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# In cgroup 2, and in cgroup 1: the limit, what is used, and the part of that which is idle page cache.
_MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)
_QUOTA_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))


def total_memory() -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _memory_limits())])


def available_memory() -> int:
    return min([psutil.virtual_memory().available, *(max(limit - used, 0) for limit, used in _memory_limits())])


def cpu_quota() -> float:
    """In cores. Infinite where no cgroup sets one."""
    cores = float("inf")
    for folder in _cgroups("cpu"):
        for files in _QUOTA_FILES:
            with suppress(OSError, ValueError):  # "max" is no limit
                quota, period = map(int, " ".join((folder / file).read_text() for file in files).split())
                cores = min(cores, quota / period) if quota > 0 else cores
    return cores


def allowed_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def _memory_limits() -> Iterator[tuple[int, int]]:
    for folder in _cgroups("memory"):
        for limit_file, used_file, cache_row in _MEMORY_FILES:
            with suppress(OSError, ValueError):
                limit, used = (int((folder / file).read_text()) for file in (limit_file, used_file))
                rows = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                yield limit, used - int(rows.get(cache_row, 0))


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's own, and each above it, since any of them can hold the limit."""
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                yield from (_CGROUPS / (controllers and controller) / each for each in (own, *own.parents))
