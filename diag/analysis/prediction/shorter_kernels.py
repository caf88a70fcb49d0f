"""How much of the time that is saved on the device reaches the step.

Shorter kernels gain nothing once the host cannot keep up with them. The profiler slows the host, so a step that its
kernels limit can look limited by the host while it is traced. The replay therefore uses the host's unprofiled pace.
"""

from dataclasses import dataclass, replace

import numpy as np

from diag.analysis.prediction.dependencies import BLOCKED_LAUNCH_NS, build_program
from diag.analysis.prediction.replay import Program
from diag.analysis.steps.typical import Steps
from diag.analysis.timeline.intervals import Intervals
from diag.trace.names import LAUNCH_ROLES

# The share of the traced host time that is the program's own. docs/predictions.md has what was measured.
USUAL_OWN_SHARE, LEAST_OWN_SHARE = 0.6, 0.25
_MATCHES_WITHIN = 0.01
_REPLAY_ERROR = 0.05  # and kernels do not take quite as long in the timed steps as in the traced ones
_BISECTIONS = 7


@dataclass(frozen=True)
class ShorterKernels:
    slowest_host: Program
    fastest_host: Program
    is_timed: bool

    @classmethod
    def of(cls, recorded: Steps, timed_us: float | None) -> "ShorterKernels | None":
        """`recorded` is the trace with the profiler's overhead still in it, and `timed_us` the unprofiled step."""
        if not (program := build_program(recorded)):
            return None
        view, launches = recorded.view, recorded.view.events(*LAUNCH_ROLES)
        blocked = Intervals.of(view.host.start[launches] + BLOCKED_LAUNCH_NS, view.host.end[launches])
        program = program.without(blocked & Intervals.of(view.ops.start, view.ops.end))
        most, least = 1.0, USUAL_OWN_SHARE
        if timed_us is not None:
            # The profiler also widens the gaps inside a CUDA graph, which no faster host makes up for.
            device_us = _with_host_share(program, LEAST_OWN_SHARE).step_us()
            most = _share_that_gives(program, max(timed_us, device_us) * (1 + _MATCHES_WITHIN))
            # Where the device alone explains the timed step, that step does not show how much faster the host is.
            is_hidden = timed_us < device_us * (1 + _REPLAY_ERROR)
            least = min(least, most) if is_hidden else most
        return cls(_with_host_share(program, most), _with_host_share(program, least), timed_us is not None)

    def gains_us(self, saves_us: tuple[float, float]) -> tuple[float, float, float]:
        """At least, probably, and at most."""
        least_us, most_us = _gain_us(self.slowest_host, saves_us[0]), _gain_us(self.fastest_host, saves_us[1])
        # Where only a traced step is known, the prediction is of a traced step too, like those that it is ranked with.
        best_us = most_us if self.is_timed else _gain_us(self.slowest_host, saves_us[1])
        return least_us, (least_us + best_us) / 2, most_us


def _with_host_share(program: Program, share: float) -> Program:
    return replace(program, work=(program.work * share).astype(np.int64))


def _share_that_gives(program: Program, step_us: float) -> float:
    """The largest share of the host's time with which the step takes no longer."""
    if program.step_us() <= step_us:
        return 1.0
    low, high = LEAST_OWN_SHARE, 1.0
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (low, middle) if _with_host_share(program, middle).step_us() > step_us else (middle, high)
    return low


def _gain_us(program: Program, saved_us: float) -> float:
    kept = max(1 - saved_us * 1e3 * program.n_steps / max(program.length.sum(), 1), 0)
    return max(program.step_us() - replace(program, length=(program.length * kept).astype(np.int64)).step_us(), 0)
