"""How much of the time in the pass with stacks is the program's own, and how much is the tracer's."""

import numpy as np

from diag.analysis.steps.typical import Steps
from diag.analysis.timeline.device_view import DeviceView
from diag.analysis.timeline.intervals import Intervals, innermost
from diag.analysis.timeline.launch_order import count_starting
from diag.trace import names
from diag.trace.names import Role
from diag.trace.timeline import Ints, Mask, distinct, grouped

TRACER_NS = 20_000  # this much of any stretch between two events may be the tracer's own time
TIGHT_RUNS = 100  # a short line that runs this often is nearly all tracer
_PLAIN_SHARE = 0.01  # a plain line takes 50 ns, and 5 µs under the tracer
_PAUSED = 0.02  # the longest runs of a place in a loop hold the tracer's pauses, and the machine's


def tight_lines(view: DeviceView, lines: Ints) -> Ints:
    lengths = view.host.end[lines] - view.host.start[lines]
    runs = grouped(view.host.name[lines]).values()
    tight = [lines[rows] for rows in runs if len(rows) >= TIGHT_RUNS and np.median(lengths[rows]) < TRACER_NS]
    return np.concatenate([lines[:0], *tight])


def _without_pauses(lengths: np.ndarray) -> np.ndarray:
    return np.minimum(lengths, np.quantile(lengths, 1 - _PAUSED, method="lower"))


class Stretches:
    """A thread's time, cut at every edge of an event. `loops` holds the tight lines and the time between them."""

    def __init__(self, stacks: Steps, thread: int, loops: Intervals) -> None:
        view, host, on_thread = stacks.view, stacks.view.host, stacks.view.host.thread == thread
        self._view, self._host, self._events, self._loops = view, host, np.flatnonzero(on_thread), loops
        self._lines, frames = (each[on_thread[each]] for each in (view.events(Role.LINE), view.events(Role.FRAME)))
        markers = (stacks.typical.marker_start, stacks.typical.marker_end)
        self.edges = distinct(np.concatenate([host.start[on_thread], host.end[on_thread], *markers]))
        self._starts, self._lengths = self.edges[:-1], np.diff(self.edges)
        self._line = np.append(self._lines, -1)[innermost(host.start[self._lines], host.end[self._lines], self._starts)]
        self._line_name = np.append(host.name, -1)[self._line]
        has_lines = count_starting(view, self._lines, host.start[frames], host.end[frames]) > 0
        self._users_frames, self._library_frames = frames[has_lines], frames[~has_lines]

    def tiers_ns(self) -> list[np.ndarray]:
        """Each stretch's time, surest first: what is the program's own, then the rest of it in ordinary code and in
        libraries, in loops that call a library, and in loops that call none."""
        view, loops, starts, lengths = self._view, self._loops, self._starts, self._lengths
        is_tight = loops.holds(starts)
        is_unmarked = is_tight & np.isin(self._line, self._unmarked_repeats())
        own = np.where(is_tight, self._in_tight_lines(is_tight & ~is_unmarked), np.maximum(lengths - TRACER_NS, 0))
        # As much of the unmarked repeats is the program's as of the marked ones.
        for name in distinct(self._line_name[is_unmarked]):
            marked, unmarked = (self._line_name == name) & ~is_unmarked, (self._line_name == name) & is_unmarked
            own[unmarked] = lengths[unmarked] * own[marked].sum() / max(lengths[marked].sum(), 1)
        is_ordinary = ~is_tight | view.covered(self._library_frames).holds(starts)
        calls_out = count_starting(view, self._library_frames, loops.starts, loops.ends) > 0
        in_calling_loop = Intervals(loops.starts[calls_out], loops.ends[calls_out]).holds(starts)
        tier = np.select([is_ordinary, in_calling_loop], [0, 1], 2)
        slower = np.minimum(own * is_tight, lengths - own)  # a traced step may run at half this pass's pace
        ordinary, calling, plain = ((lengths - own - slower) * (tier == each) for each in range(3))
        return [own, ordinary + slower, calling, plain]

    def _unmarked_repeats(self) -> Ints:
        """The last range of a line that repeats too often holds all further repeats, and the tracer's time for them."""
        host, lines = self._host, self._lines
        starts, ends = (np.searchsorted(self.edges, times[lines]) for times in (host.start, host.end))
        repeats = (np.diff(host.name[lines]) == 0) & np.isin(starts[1:] - ends[:-1], (0, 1))  # with no event between
        last_of_run = np.flatnonzero(np.append(~repeats, True)[: len(lines)])
        return lines[last_of_run[np.diff(last_of_run, prepend=-1) >= names.MAX_LINE_REPEATS]]

    def _in_tight_lines(self, is_tight: Mask) -> np.ndarray:
        """By how much each place in a loop outlasts the time between two lines, which is all the tracer's."""
        host, starts, lengths = self._host, self._starts, self._lengths
        own = _PLAIN_SHARE * np.minimum(lengths, TRACER_NS)
        follows_line = np.isin(starts, host.end[self._lines])
        between_lines = is_tight & follows_line & np.isin(self.edges[1:], host.start[self._lines])
        if not between_lines.any():
            return own
        # The pace is read at each moment, as it can double within a step.
        tracer = np.interp(starts, starts[between_lines], _without_pauses(lengths[between_lines]))
        edge = np.full(len(self.edges), -1)
        for side, times in enumerate((host.start, host.end)):
            edge[np.searchsorted(self.edges, times[self._events])] = 2 * host.name[self._events] + side
        place = edge[:-1].astype(np.int64) * len(self._view.timeline.names) + self._line_name
        # Entering and leaving one of the user's functions costs the tracer more than a line does.
        at_call = np.isin(self.edges, np.append(host.start[self._users_frames], host.end[self._users_frames]))
        timed = np.flatnonzero(is_tight & ~follows_line & ~at_call[:-1] & ~at_call[1:])
        for rows in grouped(place[timed]).values():
            runs = _without_pauses(lengths[timed[rows]])
            own[timed[rows]] += runs * max(1 - tracer[timed[rows]].sum() / runs.sum(), 0)
        return np.minimum(own, lengths)
