"""Traces a workload in turns, with untraced steps beside the traced ones to show what the profiler costs."""

import math
import statistics
from pathlib import Path

from diag.evidence import Turn
from diag.recording.instruments import accelerator
from diag.recording.instruments import profiler as profiling
from diag.recording.probes.ranges import Range
from diag.recording.probes.torch_internals import operators_unrecorded
from diag.recording.protocol import TRACE_TURNS
from diag.recording.targets.workload import Label
from diag.recording.worker import timing
from diag.recording.worker.loop import Loop
from diag.trace import names

TRACE_S = 0.6
MIN_TRACED_STEPS, MAX_TRACED_STEPS = 3, 32
DISCARDED = names.PHASE_PREFIX + "discarded"


def steps_to_trace(loop: Loop, step_s: float) -> int:
    return loop.whole_cycles(min(max(TRACE_S / step_s, MIN_TRACED_STEPS), MAX_TRACED_STEPS))


class TraceInTurns:
    """The profiler stays on while backends take turns, so that drift does not pass for a cause."""

    def __init__(self, loop: Loop, step_s: float, labelled: Label) -> None:
        self._loop, self._step_s, self._labelled = loop, step_s, labelled
        self._steps_left, self._turns_left = steps_to_trace(loop, step_s), TRACE_TURNS
        self.turns: list[Turn] = []
        self._profiler = profiling.new_profiler(loop.device)
        self._profiler.start()

    def take_turn(self) -> None:
        loop = self._loop
        steps = min(loop.whole_cycles(math.ceil(self._steps_left / self._turns_left)), self._steps_left)
        self._steps_left, self._turns_left = self._steps_left - steps, self._turns_left - 1
        if not steps:
            return
        is_short = self._step_s < timing.LONG_STEP_S
        # The profiler's start-up lands in the first step that it sees, and caches are cold after a turn.
        discarded = max(timing.steps_to_discard(self._step_s), 0 if self.turns else 1)
        untraced_us = [self._untraced_us()]
        if accelerator.is_asynchronous(loop.device):
            loop.run_marked(discarded, DISCARDED, operators_unrecorded)
            loop.run_marked(steps, names.LIGHT_STEP, operators_unrecorded)
        with self._labelled():
            loop.run_marked(discarded, DISCARDED)
            with Range(names.PHASE_PREFIX + "trace"):
                loop.run_marked(steps)
        if is_short:
            untraced_us.append(self._untraced_us())
        self.turns.append(Turn(steps=steps, untraced_us=statistics.fmean(untraced_us)))

    def _untraced_us(self) -> float:
        with profiling.paused(self._profiler, self._loop.device):
            return timing.timed_round(self._loop, self._step_s)[0]

    def save(self, path: Path) -> None:
        self._profiler.stop()
        profiling.save_trace(self._profiler, path)
