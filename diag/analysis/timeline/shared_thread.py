"""Where one thread feeds many devices, each device's view keeps only its own operators, and a summary of the others'.

Otherwise each device would be set against the whole thread. The summaries keep every class of host time as it was.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from diag.analysis.timeline.device_view import DeviceView
from diag.analysis.timeline.intervals import Intervals
from diag.trace.names import LAUNCH_ROLES, OPERATOR_ROLES, Kind, Role
from diag.trace.timeline import HostEvents, Ints, distinct, grouped

MANY_DEVICES = 16  # up to here, the whole thread costs little
_SHORT_NS = 100_000  # longer operators and pauses stay in every view, since they may be what holds it up
_SUMMARY_ROLES = (Role.OTHER_DEVICES, Role.DISPATCH, Role.LAUNCH)


def with_own_operators(views: list[DeviceView]) -> Iterator[DeviceView]:
    is_shared = len(views) > MANY_DEVICES and all(view.timeline is views[0].timeline for view in views)
    launching = views[0].host.thread[views[0].timeline.ops.launch[views[0].timeline.ops.launch >= 0]]
    if not (is_shared and len(distinct(launching)) == 1):
        yield from views
        return
    whole = DeviceView(views[0].timeline, views[0].device, views[0].timeline.ops)
    host, calls = whole.host, whole.events(*OPERATOR_ROLES, *LAUNCH_ROLES)
    trees = whole.outermost(calls)
    others = whole.events(Role.SYNC, Role.API, Role.ALLOCATE, Role.FREE)
    trees = np.setdiff1d(trees[host.end[trees] - host.start[trees] < _SHORT_NS], whole.enclosing(others, trees))
    tree_of = np.full(len(host.start) + 1, -1)
    tree_of[calls] = whole.enclosing(calls, trees)
    members, busy = grouped(tree_of[:-1]), whole.covered(trees)
    launches = whole.time_in(*LAUNCH_ROLES) & busy
    runs = Intervals.of(busy.starts, busy.ends + _SHORT_NS)
    runs = Intervals(runs.starts, runs.ends - _SHORT_NS)
    for view in views:
        own = distinct(tree_of[view.ops.launch])
        kept = np.sort(np.concatenate([members.get(tree, trees[:0]) for tree in {-1, *own.tolist()}]))
        edges = distinct(np.concatenate([host.start[kept], host.end[kept], view.ops.start, view.ops.end]))
        foreign = runs - whole.covered(own[own >= 0])
        cuts = distinct(np.concatenate([edges, foreign.starts, foreign.ends]))
        starts, ends = (edge[foreign.holds(cuts[:-1])] for edge in (cuts[:-1], cuts[1:]))
        lengths = (ends - starts, busy.within(starts, ends), launches.within(starts, ends))
        yield _with_summaries(view, kept, int(launching[0]), starts, np.concatenate(lengths))


def _with_summaries(view: DeviceView, kept: Ints, thread: int, starts: Ints, lengths: Ints) -> DeviceView:
    timeline, lasts = view.timeline, lengths > 0
    start, role = np.tile(starts, len(_SUMMARY_ROLES))[lasts], np.repeat(_SUMMARY_ROLES, len(starts))[lasts]
    name, kind, threads, inputs = (np.full(len(start), n) for n in (len(timeline.names), Kind.PYTHON, thread, -1))
    added = HostEvents(start, start + lengths[lasts], name, kind, role, threads, inputs)
    host, position = view.host.take(kept).merged_with(added, np.zeros(len(kept) + len(start), dtype=np.int64))

    def moved(events: Ints) -> Ints:
        found = np.minimum(np.searchsorted(kept, events), len(kept) - 1)
        return np.where(kept[found] == events, position[found], -1)

    forward, backward = map(moved, timeline.autograd_links)
    is_linked, ops = (forward >= 0) & (backward >= 0), replace(view.ops, launch=moved(view.ops.launch))
    has_syncs = host.having(Role.SYNC).any()  # which may wait for another device
    timeline = replace(
        timeline,
        names=[*timeline.names, "work for other devices"],
        host=host,
        ops=replace(timeline.ops, launch=moved(timeline.ops.launch)) if has_syncs else ops,
        autograd_links=(forward[is_linked], backward[is_linked]),
        whole_extent=view.extent,
        matches={},
    )
    return DeviceView(timeline, view.device, ops)
