"""A server's traced steps run one at a time, but on whichever thread is free."""

from dataclasses import replace

import numpy as np

from diag.trace import names
from diag.trace.timeline import Timeline


def on_one_thread(timeline: Timeline) -> Timeline:
    """Each step's own events move to one new thread, as if a loop had run them. Other requests' events stay."""
    host, allocations = timeline.host, timeline.allocations
    steps = np.flatnonzero(timeline.names_where(names.STEP.__eq__)[host.name])
    if not len(steps):
        return timeline
    new_thread = len(timeline.thread_process)

    def moved(threads: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """A line's range may begin just before its step, so an event goes with the last step that it overlaps."""
        step = steps[np.maximum(np.searchsorted(host.start[steps], ends, side="right") - 1, 0)]
        is_own = (threads == host.thread[step]) & (ends >= host.start[step]) & (starts <= host.end[step])
        return np.where(is_own, new_thread, threads)

    return replace(
        timeline,
        host=replace(host, thread=moved(host.thread, host.start, host.end)),
        allocations=replace(allocations, thread=moved(allocations.thread, allocations.start, allocations.start)),
        thread_process=np.append(timeline.thread_process, timeline.thread_process[host.thread[steps[0]]]),
    )
