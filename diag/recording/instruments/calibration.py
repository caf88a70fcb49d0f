"""Measures what the profiler costs for one event and for one launch."""

import time
from collections.abc import Callable

import torch

from diag.recording.hooks.kineto import operators_unrecorded
from diag.recording.hooks.torch_internals import unseen_by_modes
from diag.recording.instruments.accelerator import is_asynchronous

_CALLS, _REPEATS = 20, 15  # few, since they stay in the trace
_EVENTS_PER_CALL = 5  # t, transpose, as_strided, add_, view
# Each start of the profiler loses one more of CUPTI's first kernel records: pytorch/pytorch#192021.
_SPARE_KERNELS = 32


class Calibration:
    """Create it before any profiling, which slows what follows."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        with unseen_by_modes():
            on_host, on_device = torch.zeros(2, 2, device="cpu"), torch.zeros(2, 2, device=device)
        self._operators = lambda: (on_host.t(), on_host.add_(on_host), on_host.view(-1))
        self._launch = lambda: on_device.add_(on_device)
        with unseen_by_modes():
            self._plain_launch_ns = self._launch_ns()

    def costs_ns(self) -> tuple[float, float]:
        """Call it while the profiler runs. The two sides take turns, since a machine's pace can change twofold."""
        recorded_ns, plain_ns = [], []
        with unseen_by_modes():
            for _ in range(_REPEATS):
                recorded_ns.append(_each_ns(self._operators))
                with operators_unrecorded():
                    plain_ns.append(_each_ns(self._operators))
            event_ns = max(min(recorded_ns) - min(plain_ns), 0) / _EVENTS_PER_CALL
            return event_ns, max(self._launch_ns() - self._plain_launch_ns - event_ns, 0)

    def _launch_ns(self) -> float:
        return min(_each_ns(self._launch) for _ in range(_REPEATS)) if is_asynchronous(self._device) else 0.0


def launch_spare_kernels(devices: list[torch.device]) -> None:
    """For CUPTI to lose in place of the program's."""
    with unseen_by_modes():
        for spare in (torch.empty(1, device=device) for device in devices if device.type == "cuda"):
            for _ in range(_SPARE_KERNELS):
                spare.fill_(1)


def _each_ns(work: Callable[[], object]) -> float:
    began = time.perf_counter_ns()
    for _ in range(_CALLS):
        work()
    return (time.perf_counter_ns() - began) / _CALLS
