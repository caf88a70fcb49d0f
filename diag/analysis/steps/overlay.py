"""Lays the lines, layers and shapes of the pass with stacks over the traced steps, which keep their own times.

Stacks slow Python severalfold, so that pass says only what ran where. Both passes call the same operators, and each
gap between two of them is shared among the lines that ran in the same gap there. docs/method.md has the limits.
"""

from dataclasses import dataclass, replace

import numpy as np

from diag.analysis.steps.alignment import align
from diag.analysis.steps.own_time import TRACER_NS, Stretches, tight_lines
from diag.analysis.steps.typical import FAR_LONGER, Steps
from diag.analysis.timeline.device_view import DeviceView
from diag.analysis.timeline.events import called_operators, layer_events, library_calls
from diag.analysis.timeline.intervals import Intervals, innermost, parents
from diag.trace.builder import Interner
from diag.trace.names import LAUNCH_ROLES, OPERATOR_ROLES, Kind, Role
from diag.trace.timeline import HostEvents, Ints, Mask, distinct

_LEAST_KEPT = (1, 0.02, 0, 0)  # of each tier of time, so that no line vanishes
_JITTER_NS = 1_000_000  # a gap that is this much longer, and FAR_LONGER too, holds work that the stacks never saw


def with_stacks(steps: Steps, stacks: Steps) -> Steps:
    source, target = _Pass(stacks), _Pass(steps)
    spans = _Spans(stacks, source.thread)
    interned = Interner()
    own_ids, source_ids = (interned.column(each.view.timeline.names) for each in (target, source))
    inputs, added = steps.view.host.inputs.copy(), []
    templates = [source.anchors(step, source_ids) for step in range(len(stacks.typical))]
    outlines = [spans.outline(anchors) for anchors in templates]
    own_anchors = [target.anchors(step, own_ids) for step in range(len(steps.typical))]
    for step, like in enumerate(_most_alike(own_anchors, templates)):
        matches = align(own_anchors[step].token, templates[like].token)
        added.append(spans.events_of(*outlines[like].laid_over(own_anchors[step], matches, spans)))
        own, theirs = _same_operators(target.operators(step), source.operators(like), own_ids, source_ids)
        recorded = stacks.view.host.inputs[theirs]
        inputs[own] = np.where(recorded >= 0, recorded + len(steps.view.timeline.recorded_inputs), -1)
    return _with_events(steps, stacks, inputs, target.thread, *map(np.concatenate, zip(*added, strict=True)))


@dataclass(frozen=True)
class _Anchors:
    """What both passes record of one step, in order: its start, each operator, each range's two edges, and its end."""

    token: Ints
    enter: Ints
    leave: Ints  # the same as `enter`, except for an operator


@dataclass(frozen=True)
class _Operators:
    event: Ints
    name: Ints
    top: Ints  # for each, the position of the called operator that it lies in
    is_top: Mask


class _Pass:
    def __init__(self, steps: Steps) -> None:
        self.view, self._typical = steps.view, steps.typical
        view, host = steps.view, steps.view.host
        self.thread = int(np.bincount(host.thread[view.events(Role.STEP)], minlength=1).argmax())
        self._called = called_operators(view)
        self._all = view.events(*OPERATOR_ROLES)
        self._all = self._all[view.enclosing(self._all, self._called) >= 0]
        others = view.events(Role.DISPATCH, Role.RANGE, Role.OWN_RANGE, Role.DATALOADER, Role.REGION, Role.GUARD)
        leaves = view.outermost(np.union1d(self._called, view.events(*LAUNCH_ROLES, Role.SYNC, Role.OPAQUE)))
        self._ranges = others[(view.enclosing(others, leaves) < 0) & (host.thread[others] == self.thread)]
        self._leaves = leaves[host.thread[leaves] == self.thread]

    def _in_step(self, events: Ints, step: int) -> Ints:
        host = self.view.host
        start, end = self._typical.marker_start[step], self._typical.marker_end[step]
        return events[(host.start[events] >= start) & (host.end[events] <= end)]

    def anchors(self, step: int, name_ids: Ints) -> _Anchors:
        host, leaves, ranges = self.view.host, self._in_step(self._leaves, step), self._in_step(self._ranges, step)
        start, end = self._typical.marker_start[[step]], self._typical.marker_end[[step]]
        opened, closed = 2 * name_ids[host.name[ranges]] + 2, 2 * name_ids[host.name[ranges]] + 3
        token = np.concatenate([[0], opened, 2 * name_ids[host.name[leaves]] + 2, closed[::-1], [1]])
        enter = np.concatenate([start, host.start[ranges], host.start[leaves], host.end[ranges][::-1], end])
        leave = np.concatenate([start, host.start[ranges], host.end[leaves], host.end[ranges][::-1], end])
        order = np.lexsort((leave, enter))
        leave = np.maximum.accumulate(leave[order])
        return _Anchors(token[order], np.maximum(enter[order], np.append(start, leave[:-1])), leave)

    def operators(self, step: int) -> _Operators:
        """On every thread, one after the other."""
        host, events = self.view.host, self._in_step(self._all, step)
        events = events[np.lexsort((host.thread[events], host.thread[events] != self.thread))]
        is_top = np.isin(events, self._called)
        is_top[:1] = True
        return _Operators(events, host.name[events], np.cumsum(is_top) - 1, is_top)


def _most_alike(own: list[_Anchors], templates: list[_Anchors]) -> list[int]:
    """For each step, one with stacks that has about as many operators. Among those, long steps go with long ones."""

    def length(anchors: _Anchors) -> int:
        return int(anchors.leave[-1] - anchors.enter[0])

    by_length = sorted(range(len(templates)), key=lambda like: length(templates[like]))
    sizes, chosen = np.array([len(templates[like].token) for like in by_length]), []
    for anchors, rank in zip(own, np.argsort(np.argsort(list(map(length, own)))), strict=True):
        distance = np.abs(sizes - len(anchors.token))
        closest = np.flatnonzero(distance == distance.min())
        chosen.append(by_length[closest[rank * len(closest) // len(own)]])
    return chosen


def _same_operators(own: _Operators, theirs: _Operators, own_ids: Ints, their_ids: Ints) -> tuple[Ints, Ints]:
    """Pairs of events. Inside two called operators that match, the nth goes with the nth."""
    if not (len(own.event) and len(theirs.event)):
        return own.event[:0], own.event[:0]
    own_names, their_names = own_ids[own.name], their_ids[theirs.name]
    top = align(own_names[own.is_top], their_names[theirs.is_top])[own.top]
    offset = np.arange(len(top)) - np.flatnonzero(own.is_top)[own.top]
    like = np.minimum(np.flatnonzero(theirs.is_top)[top] + offset, len(their_names) - 1)
    agrees = (theirs.top[like] == top) & (their_names[like] == own_names)
    return own.event[agrees], theirs.event[like[agrees]]


@dataclass(frozen=True)
class _Outline:
    """One step with stacks. Each gap between two anchors is a row of pieces, each of which lies in one span."""

    first_piece: Ints  # of the gap after each anchor
    span: Ints
    tiers_ns: list[np.ndarray]  # each piece's time, by how surely it is the program's own
    anchor_span: Ints

    def laid_over(self, own: _Anchors, matches: Ints, spans: "_Spans") -> tuple[Ints, Ints]:
        """The edges of the traced step's pieces, and the span of each."""
        gap = np.where(matches[:-1] >= 0, matches[:-1], matches[1:] - 1)
        gap_ns, n_gaps = own.enter[1:] - own.leave[:-1], len(gap)
        n_pieces = np.where(gap >= 0, np.append(np.diff(self.first_piece), 0)[gap], 0)
        row = np.repeat(np.arange(n_gaps), n_pieces)
        piece = np.arange(len(row)) + (self.first_piece[gap] - (np.cumsum(n_pieces) - n_pieces))[row]
        # The gap is filled from the surest time first.
        lengths, offered = np.zeros(len(row)), np.zeros(n_gaps)
        for tier_ns, least in zip(self.tiers_ns, _LEAST_KEPT, strict=True):
            in_gap = np.bincount(row, tier_ns[piece], n_gaps)
            lengths += tier_ns[piece] * np.clip((gap_ns - offered) / np.maximum(in_gap, 1), least, 1)[row]
            offered += in_gap
        is_known = gap_ns <= FAR_LONGER * offered + _JITTER_NS
        lengths *= np.where(is_known, gap_ns / np.maximum(np.bincount(row, lengths, n_gaps), 1e-9), 1)[row]
        filled = np.bincount(row, lengths, n_gaps)
        starts = own.leave[row] + np.cumsum(lengths) - lengths - (np.cumsum(filled) - filled)[row]
        # In each gap: its anchor, its pieces, and what no piece accounts for.
        edges = np.concatenate([own.enter[:-1], starts, own.leave[:-1] + filled])
        position = np.arange(len(matches))
        before = np.maximum.accumulate(np.where(matches >= 0, position, 0))
        after = np.minimum.accumulate(np.where(matches >= 0, position, n_gaps)[::-1])[::-1]
        own_span = np.where(matches >= 0, self.anchor_span[matches], -1)
        own_span[[0, -1]] = self.anchor_span[[0, -1]]
        around = spans.around(own_span[before[:-1]], own_span[after[1:]])
        span = np.concatenate([np.where(matches[:-1] >= 0, own_span[:-1], around), self.span[piece], around])
        order = np.argsort(np.concatenate([np.arange(n_gaps), row, np.arange(n_gaps)]), kind="stable")
        edges = np.maximum.accumulate(np.append(np.rint(edges[order]).astype(np.int64), own.enter[-1]))
        lasts = np.diff(edges) > 0
        return edges[np.append(lasts, True)], span[order][lasts]


class _Spans:
    """The user's lines, the library calls that they make, and the layers, in the pass with stacks."""

    def __init__(self, stacks: Steps, thread: int) -> None:
        view, host, lines = stacks.view, stacks.view.host, stacks.view.events(Role.LINE)
        # A call that is under way when a step begins was not seen in the first one, and would split the tree in two.
        calls, step_of = library_calls(view, lines), stacks.windows.marker_of
        crossing = calls[step_of(host.start[calls]) != step_of(host.end[calls])]
        calls = calls[~np.isin(host.name[calls], host.name[crossing])]
        events = distinct(np.concatenate([lines, layer_events(view), calls]))
        self._events = events[host.thread[events] == thread]
        self._start, self._end = host.start[self._events], host.end[self._events]
        self._parent = np.append(parents(self._start, self._end), -1)
        self._depth, above = np.append(np.zeros_like(self._events), -1), self._parent
        while (above >= 0).any():
            self._depth, above = self._depth + (above >= 0), self._parent[above]
        is_tight = np.isin(self._events, tight_lines(view, lines))
        self._join_consecutive_lines(host.role[self._events] == Role.LINE, is_tight)
        stretches = Stretches(stacks, thread, Intervals.of(self._start[is_tight], self._end[is_tight]))
        self._edges, self._tiers_ns = stretches.edges, stretches.tiers_ns()

    def _join_consecutive_lines(self, is_line: Mask, is_tight: Mask) -> None:
        """The tracer's time between two lines of a function is not their caller's."""
        by_parent = np.argsort(self._parent[:-1], kind="stable")
        this, following = by_parent[:-1], by_parent[1:]
        in_a_row = (self._parent[this] == self._parent[following]) & is_line[this] & is_line[following]
        in_a_row &= (self._start[following] - self._end[this] < TRACER_NS) | (is_tight[this] & is_tight[following])
        self._end[this[in_a_row]] = self._start[following[in_a_row]]

    def outline(self, anchors: _Anchors) -> _Outline:
        edges = self._edges
        stretch = np.arange(*np.searchsorted(edges, [anchors.enter[0], anchors.leave[-1]]))
        gap = np.searchsorted(anchors.enter, edges[stretch], side="right") - 1
        in_gap = edges[stretch] >= anchors.leave[gap]
        stretch, gap = stretch[in_gap], gap[in_gap]
        span = innermost(self._start, self._end, edges[stretch])
        begins = (np.diff(span, prepend=-2) != 0) | (np.diff(gap, prepend=-1) != 0)
        piece = np.cumsum(begins) - 1
        return _Outline(
            first_piece=np.searchsorted(gap[begins], np.arange(len(anchors.token))),
            span=span[begins],
            tiers_ns=[np.bincount(piece, ns[stretch]) for ns in self._tiers_ns],
            anchor_span=innermost(self._start, self._end, anchors.enter),
        )

    def around(self, one: Ints, other: Ints) -> Ints:
        """The innermost span that holds both."""
        while (differs := one != other).any():
            is_deeper = self._depth[one] >= self._depth[other]
            one, other = (
                np.where(differs & is_deeper, self._parent[one], one),
                np.where(differs & ~is_deeper, self._parent[other], other),
            )
        return one

    def events_of(self, edges: Ints, span: Ints) -> tuple[Ints, ...]:
        """Each run of pieces within one span becomes an event: its source, start, end and depth."""
        found: list[tuple[Ints, ...]] = [(span[:0],) * 4]
        for depth in range(self._depth[span].max(initial=-1), -1, -1):
            begins = np.diff(span, prepend=-2) != 0
            edges, span = edges[np.append(begins, True)], span[begins]
            here = self._depth[span] == depth
            found.append((self._events[span[here]], edges[:-1][here], edges[1:][here], self._depth[span[here]]))
            span = np.where(here, self._parent[span], span)
        return tuple(map(np.concatenate, zip(*found, strict=True)))


def _with_events(
    steps: Steps, stacks: Steps, inputs: Ints, thread: int, source: Ints, start: Ints, end: Ints, depth: Ints
) -> Steps:
    view, timeline, theirs = steps.view, steps.view.timeline, stacks.view.timeline
    all_names = [*timeline.names, *sorted({*theirs.names} - {*timeline.names})]
    ids = {name: number for number, name in enumerate(all_names)}
    name_ids = np.array([ids[name] for name in theirs.names])
    role = np.where(theirs.host.role[source] == Role.FRAME, Role.LIBRARY_CALL, theirs.host.role[source])
    kind, threads, no_inputs = (np.full(len(source), value) for value in (Kind.PYTHON, thread, -1))
    added = HostEvents(start, end, name_ids[theirs.host.name[source]], kind, role, threads, no_inputs)
    old = replace(view.host, inputs=inputs)
    # Of events that begin and end together, a step holds the lines, and a line holds the operator.
    rank = np.append(np.where(old.having(Role.STEP), -1, depth.max(initial=0) + 1), depth)
    host, moved = old.merged_with(added, rank)
    moved = np.append(moved, -1)
    timeline = replace(
        timeline,
        names=all_names,
        host=host,
        ops=replace(timeline.ops, launch=moved[timeline.ops.launch]),
        autograd_links=(moved[timeline.autograd_links[0]], moved[timeline.autograd_links[1]]),
        recorded_inputs=[*timeline.recorded_inputs, *theirs.recorded_inputs],
        matches={},
    )
    return steps.seen_in(DeviceView(timeline, view.device, replace(view.ops, launch=moved[view.ops.launch])))
