"""Replays typical steps from their dependencies: host order, launches, stream order, cross-stream order and syncs.

Each operation keeps its recorded delay after whatever it really waited for, and takes the trace's usual delay after
the rest. Operations that did not overlap in the trace never overlap in a replay, because the trace does not say
which of them could.
"""

from dataclasses import dataclass, replace

import numpy as np

from diag.analysis.timeline.intervals import Intervals
from diag.trace.timeline import Ints, Mask

STALL_NS = 20_000  # a longer gap between queued operations is a wait for something, not the device's own pace


@dataclass(frozen=True)
class Program:
    """Some steps' launches and syncs in host order. Dependencies count back, so the program can repeat."""

    n_steps: int
    repeats: bool
    # One entry for each call, and one for each step's end.
    event: Ints  # the host event, or -1
    work_from: Ints  # the recorded host time before it
    work_to: Ints
    work: Ints  # how much of that time remains
    launched: Ints  # how many operations it launches
    awaits: Ints  # for a sync, how many operations back; else 0
    own: Ints  # what a sync takes that finds the device done
    wake: Ints  # from the end of the awaited operation to the sync's return
    # One entry for each operation.
    in_graph: Mask
    length: Ints
    latency: Ints  # from its launch call to its start, at the soonest
    gap: Ints  # from the end of an operation that it follows to its start, at the soonest
    after_stream: Ints  # how many operations back its stream's previous one is
    after_other: Ints  # the same for the last one, on any stream, that had ended when it began

    def without(self, host_work: Intervals) -> "Program":
        return replace(self, work=np.maximum(self.work - host_work.within(self.work_from, self.work_to), 0))

    def without_syncs(self, syncs: Ints) -> "Program":
        gone = np.isin(self.event, syncs)
        return replace(self, awaits=np.where(gone, 0, self.awaits), own=np.where(gone, 0, self.own))

    def step_us(self) -> float:
        """The steady time of a step: the second of two passes, once the first has filled the queues."""
        calls = np.column_stack([self.work, self.launched, self.awaits, self.own, self.wake]).tolist()
        columns = (self.length, self.latency, self.gap, self.after_stream, self.after_other)
        ops = np.column_stack(columns).tolist()
        ends: list[float] = []
        now = reach = finished = previous = 0.0
        for _ in range(2 if self.repeats else 1):
            pending = iter(ops)
            for work, launched, awaits, own, wake in calls:
                now += work
                for _ in range(int(launched)):
                    length, latency, gap, stream, other = next(pending)
                    start, done = now + latency, len(ends)
                    if 0 < stream <= done:
                        start = max(start, ends[-stream] + gap)
                    if 0 < other <= done:
                        start = max(start, ends[-other] + gap)
                    ends.append(start + length)
                    reach = max(reach, start + length)
                now += own
                if 0 < awaits <= len(ends):
                    now = max(now, ends[-int(awaits)] + wake)
            previous, finished = finished, max(now, reach)
        return (finished - previous) / self.n_steps / 1e3
