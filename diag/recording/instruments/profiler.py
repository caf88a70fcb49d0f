"""Runs torch.profiler, and measures what it costs."""

import gzip
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity

from diag.recording.instruments.accelerator import is_asynchronous
from diag.recording.probes.torch_internals import operators_unrecorded

_CALIBRATION_CALLS = 200
_CALIBRATION_REPEATS = 15
_CALIBRATION_EVENTS = 5  # t, transpose, as_strided, add_, view


def new_profiler(device: torch.device, with_stack: bool = False) -> torch.profiler.profile:
    """The pass with stacks is not timed, so it takes the shapes and the memory events too."""
    activities = {ProfilerActivity.CPU, getattr(ProfilerActivity, device.type.upper(), ProfilerActivity.CPU)}
    details = dict.fromkeys(("with_stack", "record_shapes", "profile_memory"), with_stack)
    return torch.profiler.profile(activities=activities, **details)


@contextmanager
def paused(profiler: torch.profiler.profile, device: torch.device) -> Iterator[None]:
    """Of the accelerators, only CUDA's tracing can pause. Enter and leave with the device idle."""
    if device.type == "cuda":
        profiler.toggle_collection_dynamic(False, [ProfilerActivity.CUDA])
    try:
        with operators_unrecorded():
            yield
    finally:
        if device.type == "cuda":
            profiler.toggle_collection_dynamic(True, [ProfilerActivity.CUDA])


def start_quietly(profiler: torch.profiler.profile) -> None:
    """torch warns of the first block that is freed and was allocated before memory was traced. Let that be ours."""
    earlier = torch.empty(64, device="cpu")
    profiler.start()
    with suppress(OSError), open(os.devnull, "wb") as nowhere:
        stderr = os.dup(2)
        os.dup2(nowhere.fileno(), 2)
        del earlier
        os.dup2(stderr, 2)
        os.close(stderr)


def save_trace(profiler: torch.profiler.profile, path: Path) -> None:
    """torch's own gzip export uses the slowest level, and leaves half a file if interrupted."""
    plain, packed = path.with_name(f".{path.stem}"), path.with_name(f".{path.name}")
    try:
        profiler.export_chrome_trace(str(plain))
        with plain.open("rb") as source, gzip.open(packed, "wb", compresslevel=1) as target:
            shutil.copyfileobj(source, target)
        packed.replace(path)
    finally:
        plain.unlink(missing_ok=True)
        packed.unlink(missing_ok=True)


class Calibration:
    """The profiler's cost for one event and one launch. Create it before any profiling, which slows what follows."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        on_host, on_device = torch.zeros(2, 2, device="cpu"), torch.zeros(2, 2, device=device)
        self._operators = lambda: (on_host.t(), on_host.add_(on_host), on_host.view(-1))
        self._launch = lambda: on_device.add_(on_device)
        self._plain_ns = self._times_ns()

    def costs_ns(self) -> tuple[float, float]:
        with new_profiler(self._device):
            operators_ns, launch_ns = self._times_ns()
        # In case the machine was busy the first time.
        self._plain_ns = (min(self._plain_ns[0], _least_ns(self._operators)), self._plain_ns[1])
        event_ns = max(operators_ns - self._plain_ns[0], 0) / _CALIBRATION_EVENTS
        return event_ns, max(launch_ns - self._plain_ns[1] - event_ns, 0) if is_asynchronous(self._device) else 0.0

    def _times_ns(self) -> tuple[float, float]:
        return _least_ns(self._operators), _least_ns(self._launch)


def _least_ns(work: Callable[[], object]) -> float:
    times = []
    for _ in range(_CALIBRATION_REPEATS):
        began = time.perf_counter_ns()
        for _ in range(_CALIBRATION_CALLS):
            work()
        times.append((time.perf_counter_ns() - began) / _CALIBRATION_CALLS)
    return min(times)
