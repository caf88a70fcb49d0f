"""The times of one kind of step through a whole job, in bounded space."""

import statistics
from collections import deque

from diag.job_evidence import SLOWDOWN_RATIO
from diag.results import Stretch

MAX_STRETCHES = 512  # when there are this many, neighbours are joined
_BLOCK_STEPS, _MOST_BLOCK_STEPS = 16, 4096
_BLOCK_US, _GPU_BLOCK_US, _LONG_BLOCK_US = 10e3, 1e6, 30e6  # on a GPU, long enough to hold the host's waits for it
_LONG_STEP_TIMES, _LEAST_PAUSE_US = 2, 10e3
_EARLY_BLOCKS, _SLOW_BLOCKS, _SLOW_US = 8, 4, 50e3
_MOST_STEPS_AHEAD = 200


class PaceSeries:
    def __init__(self, is_asynchronous: bool, timed_us: float | None) -> None:
        self.stretches: list[Stretch] = []
        self._set_usual(timed_us)
        self._is_asynchronous, self._enough_us = is_asynchronous, _GPU_BLOCK_US if is_asynchronous else _BLOCK_US
        self._block: list[float] = []
        self._block_us, self._first_step = 0.0, 0
        self._blocks_per_stretch, self._blocks_in_last = 1, 0
        self._recent_us: deque[float] = deque(maxlen=5)
        self._ahead_us = 0.0
        self._early_us: list[float] = []
        self._slow: list[Stretch] = []
        self._alarms = 0

    def _set_usual(self, us: float | None) -> None:
        self.usual_us = us
        self.long_step_us = max(_LONG_STEP_TIMES * us, us + _LEAST_PAUSE_US) if us else float("inf")

    def add(self, step: int, us: float) -> float:
        """Returns the time that this step lost, if it was a long one."""
        lost_us = self._lost_us(us) if self._is_asynchronous or us > self.long_step_us else 0
        if not self._block:
            self._first_step = step
        self._block.append(us)
        self._block_us += us
        if (steps := len(self._block)) >= _BLOCK_STEPS:
            if self._block_us >= self._enough_us or steps >= _MOST_BLOCK_STEPS:
                self._end_block()
        elif self._block_us >= _LONG_BLOCK_US and steps >= _BLOCK_STEPS // 4:
            self._end_block()
        return lost_us

    def with_unfinished_block(self) -> list[Stretch]:
        stretches, block = list(self.stretches), list(self._block)
        return stretches + ([self._as_stretch(block)] if block else [])

    def has_slowed(self) -> bool:
        """True once for each slowdown. Each must last twice as long as the last, so that noise uses few traces."""
        if len(self._slow) < _SLOW_BLOCKS or sum(each.total_us for each in self._slow) < _SLOW_US * 2**self._alarms:
            return False
        self._early_us, self._slow = [statistics.median(each.typical_us for each in self._slow)] * _EARLY_BLOCKS, []
        self._alarms += 1
        return True

    def _lost_us(self, us: float) -> float:
        """A host that has run ahead of its GPU loses nothing when it later waits for it."""
        usual_us, ahead_us = self.usual_us or us, self._ahead_us
        if self._is_asynchronous:
            self._ahead_us = min(max(ahead_us + usual_us - us, 0), _MOST_STEPS_AHEAD * usual_us)
        return us - ahead_us - usual_us if us - ahead_us > self.long_step_us else 0

    def _as_stretch(self, block: list[float]) -> Stretch:
        typical_us = statistics.fmean(block) if self._is_asynchronous else statistics.median(block)
        return Stretch(first_step=self._first_step, steps=len(block), total_us=sum(block), typical_us=typical_us)

    def _end_block(self) -> None:
        block = self._as_stretch(self._block)
        self._block, self._block_us = [], 0.0
        self._recent_us.append(block.typical_us)
        self._set_usual(statistics.median(self._recent_us))
        self._compare_with_early_pace(block)
        if 0 < self._blocks_in_last < self._blocks_per_stretch:
            self.stretches[-1], self._blocks_in_last = _joined(self.stretches[-1], block), self._blocks_in_last + 1
            return
        if len(self.stretches) == MAX_STRETCHES:
            self.stretches = list(map(_joined, self.stretches[::2], self.stretches[1::2]))
            self._blocks_per_stretch *= 2
        self.stretches.append(block)
        self._blocks_in_last = 1

    def _compare_with_early_pace(self, block: Stretch) -> None:
        early_us = statistics.median(self._early_us) if len(self._early_us) >= _EARLY_BLOCKS // 2 else None
        if early_us and block.typical_us > SLOWDOWN_RATIO * early_us:
            self._slow = [*self._slow[1 - MAX_STRETCHES :], block]
            return
        self._slow = []
        if len(self._early_us) < _EARLY_BLOCKS or block.typical_us * SLOWDOWN_RATIO < (early_us or 0):
            self._early_us = [*self._early_us[1 - _EARLY_BLOCKS :], block.typical_us]


def _joined(first: Stretch, second: Stretch) -> Stretch:
    steps = first.steps + second.steps
    typical_us = (first.typical_us * first.steps + second.typical_us * second.steps) / steps
    return Stretch(
        first_step=first.first_step, steps=steps, total_us=first.total_us + second.total_us, typical_us=typical_us
    )
