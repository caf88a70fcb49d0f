"""How much of the time in the pass with stacks is the program's own, and how much is the tracer's."""

import numpy as np

from diag.analysis.steps.typical import Steps
from diag.analysis.timeline.device_view import DeviceView
from diag.analysis.timeline.intervals import Intervals
from diag.analysis.timeline.launch_order import count_starting
from diag.trace import names
from diag.trace.names import Role
from diag.trace.timeline import Ints, Mask, distinct, grouped

TRACER_NS = 20_000  # this much of any stretch between two events may be the tracer's own time
TIGHT_RUNS = 100  # a short line that runs this often is nearly all tracer, and its long runs are the tracer's pauses
_MARKED_SHARE, _UNMARKED_SHARE = 0.01, 0.02  # a plain line takes 50 ns; tracing it 2.5 µs, and marking it as much again


def tight_lines(view: DeviceView, lines: Ints) -> Ints:
    lengths = view.host.end[lines] - view.host.start[lines]
    runs = grouped(view.host.name[lines]).values()
    tight = [lines[rows] for rows in runs if len(rows) >= TIGHT_RUNS and np.median(lengths[rows]) < TRACER_NS]
    return np.concatenate([lines[:0], *tight])


class Stretches:
    """A thread's time, cut at every edge of an event. `loops` holds the tight lines and the time between them."""

    def __init__(self, stacks: Steps, thread: int, loops: Intervals) -> None:
        view, host, on_thread = stacks.view, stacks.view.host, stacks.view.host.thread == thread
        self._host, self._events, self._loops = host, np.flatnonzero(on_thread), loops
        self._lines, frames = (each[on_thread[each]] for each in (view.events(Role.LINE), view.events(Role.FRAME)))
        markers = (stacks.typical.marker_start, stacks.typical.marker_end)
        self.edges = distinct(np.concatenate([host.start[on_thread], host.end[on_thread], *markers]))
        self._starts, self._lengths = self.edges[:-1], np.diff(self.edges)
        has_lines = count_starting(view, self._lines, host.start[frames], host.end[frames]) > 0
        self._users_calls, self._library_calls = frames[has_lines], frames[~has_lines]
        self._view = view

    def tiers_ns(self) -> list[np.ndarray]:
        """Each stretch's time, surest first: what is the program's own, then the rest of it in ordinary code and in
        libraries, in loops that call a library, and in loops that call none."""
        view, loops, starts, lengths = self._view, self._loops, self._starts, self._lengths
        # The last range of a line that repeats too often holds all further repeats, and the tracer's time for them.
        run = np.cumsum(np.diff(self._host.name[self._lines], prepend=-1) != 0)
        is_unmarked = view.covered(self._lines[np.bincount(run)[run] >= names.MAX_LINE_REPEATS]).holds(starts)
        is_tight = loops.holds(starts) & ~is_unmarked
        short = np.minimum(lengths, TRACER_NS)
        in_tight_line = np.minimum(_MARKED_SHARE * short + self._beyond_tracer(is_tight), short)
        own = np.select([is_tight, is_unmarked], [in_tight_line, _UNMARKED_SHARE * lengths], lengths - short)
        is_ordinary = ~(is_tight | is_unmarked) | view.covered(self._library_calls).holds(starts)
        calls_out = count_starting(view, self._library_calls, loops.starts, loops.ends) > 0
        in_calling_loop = Intervals(loops.starts[calls_out], loops.ends[calls_out]).holds(starts)
        tier = np.select([is_ordinary, in_calling_loop], [0, 1], 2)
        return [own, *((lengths - own) * (tier == each) for each in range(3))]

    def _beyond_tracer(self, is_tight: Mask) -> np.ndarray:
        """By how much each place in a loop usually outlasts the time between two lines, which is all the tracer's."""
        host, starts, lengths = self._host, self._starts, self._lengths
        follows_line = np.isin(starts, host.end[self._lines])
        between_lines = is_tight & follows_line & np.isin(self.edges[1:], host.start[self._lines])
        beyond = np.zeros(len(starts))
        if not between_lines.any():
            return beyond
        # The pace is read at each moment, as it can double within a step.
        excess = lengths - np.interp(starts, starts[between_lines], lengths[between_lines])
        place = np.full(len(self.edges), -1)
        for side, times in enumerate((host.start, host.end)):
            place[np.searchsorted(self.edges, times[self._events])] = 2 * host.name[self._events] + side
        # Entering and leaving one of the user's functions costs the tracer more than a line does.
        at_call = np.isin(self.edges, np.append(host.start[self._users_calls], host.end[self._users_calls]))
        timed = np.flatnonzero(is_tight & ~follows_line & ~at_call[:-1] & ~at_call[1:])
        for rows in grouped(place[timed]).values():
            beyond[timed[rows]] = max(np.median(excess[timed[rows]]), 0)
        return beyond
