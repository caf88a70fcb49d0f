"""Removable host work in a trace, found once for both the rules and the predictions."""

from collections import defaultdict

import numpy as np

from diag.analysis.steps.typical import Steps
from diag.analysis.timeline.device_view import DeviceView
from diag.analysis.timeline.host_classes import blocking_calls
from diag.analysis.timeline.intervals import Intervals
from diag.trace import names
from diag.trace.names import LAUNCH_ROLES, OPERATOR_ROLES, Role
from diag.trace.timeline import Ints


def user_syncs(steps: Steps) -> Ints:
    """Blocking calls in typical steps that some later launch waits behind. Never diag's own."""
    view, host = steps.view, steps.view.host
    launches = view.events(*LAUNCH_ROLES)
    if not view.is_asynchronous or not len(launches):
        return np.empty(0, dtype=np.int64)
    calls = steps.during(blocking_calls(view))
    # In a stranger's trace, a sync at either end only brackets the recording. In diag's own, the loop goes on.
    if names.STEP not in view.timeline.names:
        calls = calls[(host.start[calls] >= host.start[launches[0]]) & (host.end[calls] <= host.start[launches[-1]])]
    return calls[~(view.time_in(Role.OWN_SYNC) | steps.warm_up).holds(host.start[calls])]


def distinct_waits(view: DeviceView, syncs: Ints) -> Ints:
    """A blocking copy and the sync that follows it in the same operator are one wait."""
    operator = view.enclosing(syncs, view.events(*OPERATOR_ROLES))
    is_copy = view.host.role[syncs] != Role.SYNC
    return syncs[~(is_copy & (operator >= 0) & np.isin(operator, operator[~is_copy]))]


def sync_costs_ns(steps: Steps, syncs: Ints) -> Ints:
    """The idle time that each sync causes.

    Without it the host would be ahead by the time that it was blocked, so it could hide that much of the idle time
    before the next sync, and no more.
    """
    view, host = steps.view, steps.view.host
    # The copy that fetches the value belongs to the same wait.
    operator = view.enclosing(syncs, view.events(*OPERATOR_ROLES))
    fetches = view.timeline.names_where(names.WOULD_SYNC)[host.name[operator]] & (operator >= 0)
    starts, ends = np.where(fetches, host.start[operator], host.start[syncs]), host.end[syncs]
    starts = np.maximum(starts, np.append(0, np.maximum.accumulate(ends)[:-1]))
    blocking = host.start[blocking_calls(view)]
    following = np.append(blocking, view.extent[1])[np.searchsorted(blocking, ends)]
    idle = (steps.attribution.avoidable_idle() - steps.warm_up).within(starts, np.maximum(following, starts))
    return np.maximum(np.minimum(ends - starts, idle), 0)


def reading_work(steps: Steps, syncs: Ints) -> Intervals:
    """The operators that fetch a value, such as .item() or .cpu(). They go with their syncs."""
    view = steps.view
    is_read = view.timeline.names_where(lambda name: name in ("aten::to", "aten::item", "aten::is_nonzero"))
    operators = view.enclosing(syncs, view.outermost(view.events(*OPERATOR_ROLES)))
    return view.covered(view.named(operators[operators >= 0], is_read))


def regions_by_frame(steps: Steps) -> dict[str, Ints]:
    """The typical steps' compiled regions, by Dynamo's frame number."""
    regions = steps.during(steps.view.events(Role.REGION))
    found = defaultdict(list)
    for name in np.unique(steps.view.host.name[regions]):
        found[frame_of(names.region_id(steps.view.timeline.names[name]))].append(name)
    return {frame: regions[np.isin(steps.view.host.name[regions], group)] for frame, group in found.items()}


def frame_of(compile_id: str) -> str:
    return compile_id.rpartition("/")[0] or compile_id


def broken_regions(steps: Steps) -> Ints:
    """Those that another region resumes. One that an operator calls, as a compiled custom one does, resumes nothing."""
    view = steps.view
    if not len(view.events(Role.REGION)):
        return view.events(Role.REGION)
    events = steps.during(view.events(Role.REGION, Role.GRAPH_CALL, *OPERATOR_ROLES))
    parent, is_region = view.parents(events), view.host.having(Role.REGION)
    return np.unique(parent[is_region[events] & (parent >= 0) & is_region[parent]])


def break_overhead(steps: Steps, regions: Ints) -> Intervals:
    """What the regions that a break adds spend outside their graphs and kernels."""
    view = steps.view
    every = view.events(Role.REGION)
    parent = view.parents(every)
    # Whole regions inside a broken one would merge too. One in each outermost call would remain.
    whole = ~np.isin(every, parent)
    call = view.enclosing(every[whole], view.outermost(every))
    remains = every[whole][np.unique(call, return_index=True)[1]]
    merged = every[whole & np.isin(parent, regions) & ~np.isin(every, remains)]
    # Regions of one frame may nest in those of another, so take self time one depth at a time.
    overhead, left = Intervals.of(), np.sort(np.append(regions, merged))
    while len(left):
        top = view.outermost(left)
        overhead |= view.covered(top) - view.covered(every[np.isin(parent, top)])
        left = left[~np.isin(left, top)]
    classes = steps.attribution.host_thread
    work = view.time_in(Role.GRAPH_CALL, Role.COMPUTE) | classes["launch_calls"] | classes["waiting"]
    return overhead - work - steps.warm_up


def seams(steps: Steps, regions: Ints) -> Intervals:
    """What also goes once the graphs on both sides of a break are one.

    That is the end of one graph's call and the start of the next. Where generated kernels meet there, they fuse, and
    the shorter one goes.
    """
    view, host = steps.view, steps.view.host
    graphs, work = view.events(Role.GRAPH_CALL), view.outermost(view.events(Role.COMPUTE))
    call = view.enclosing(graphs, view.outermost(view.events(Role.REGION)))
    first, past = (np.searchsorted(host.start[work], edge[graphs]) for edge in (host.start, host.end))
    kept = (call >= 0) & (past > first)
    graphs, call, first, last = graphs[kept], call[kept], work[first[kept]], work[past[kept] - 1]
    # A seam is a region's own where its graph ends there, or where one of the regions that it calls begins.
    every = view.events(Role.REGION)
    holder = view.enclosing(graphs, every)
    caller = view.parents(every)[np.searchsorted(every, holder)]
    before = np.flatnonzero((call[:-1] == call[1:]) & (np.isin(holder, regions)[:-1] | np.isin(caller, regions)[1:]))
    ending, beginning = last[before], first[before + 1]
    is_generated = view.timeline.names_where(lambda name: "fused" in name)[host.name]
    length = host.end - host.start
    shorter = np.where(length[ending] < length[beginning], ending, beginning)
    return (
        Intervals.of(host.end[ending], host.end[graphs[before]])
        | Intervals.of(host.start[graphs[before + 1]], host.start[beginning])
        | view.covered(shorter[is_generated[ending] & is_generated[beginning]])
    )
