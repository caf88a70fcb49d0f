"""The device's longest idle gaps, and those that come back before the same kernel."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from diag.analysis.breakdown.source_lines import table_name
from diag.analysis.steps.typical import Steps
from diag.analysis.timeline.intervals import Intervals
from diag.analysis.timeline.launch_order import Work
from diag.results import Gap
from diag.trace import names
from diag.trace.names import OPERATOR_ROLES, Kind, Role

MAX_GAPS = 5
LONG_GAP_NS = 250_000  # far more than the code between two operators takes


@dataclass(frozen=True)
class RecurringGaps:
    us: float  # for which they leave the device idle, in one step
    each_us: float  # on the host
    per_step: float
    after: str
    before: str
    inside: str | None  # the operator or range that holds them


def recurring_gaps(steps: Steps, least_us: float) -> list[RecurringGaps]:
    view, classes, work = steps.view, steps.attribution.host_thread, Work.of(steps.view)
    own = (
        classes.get("python", classes.get("unclassified", Intervals.of())),
        classes["dispatch"] - view.host_only_operators,
    )
    in_steps = Intervals.of(steps.typical.marker_start, steps.typical.marker_end) - view.time_in(Role.OTHER_DEVICES)
    starts, ends = (np.concatenate([getattr(in_steps & each, edge) for each in own]) for edge in ("starts", "ends"))
    exposed = steps.attribution.parts["host"].within(starts, ends)  # queued kernels hide the rest
    following = np.searchsorted(work.asked_at, ends - 1)
    is_gap = (ends - starts > LONG_GAP_NS) & (following > 0) & (following < len(work))
    by_kernel = defaultdict(list)
    for gap in np.flatnonzero(is_gap).tolist():
        by_kernel[work.name[following[gap]]].append(gap)
    found, kernels = [], view.timeline.names
    for kernel, gaps in by_kernel.items():
        us, times = steps.per_step(exposed[gaps].sum()) / 1e3, len(set(following[gaps].tolist()))
        if us > least_us and times >= max(2, len(steps.typical) / 2):
            longest = gaps[int((ends - starts)[gaps].argmax())]
            around = view.events(*OPERATOR_ROLES, Role.RANGE)
            around = around[(view.host.start[around] <= starts[longest]) & (view.host.end[around] >= ends[longest])]
            inside = view.timeline.host_name(around[-1]) if len(around) else None
            after = kernels[work.name[following[longest] - 1]]
            found.append(
                RecurringGaps(
                    us,
                    float((ends - starts)[gaps].sum()) / times / 1e3,
                    steps.per_step(times),
                    after,
                    kernels[kernel],
                    inside,
                )
            )
    return found


def longest_gaps(steps: Steps) -> list[Gap]:
    view, attribution, typical = steps.view, steps.attribution, steps.typical
    if not (view.is_asynchronous or attribution.parts["kernel"]):
        return []
    idle = attribution.parts["host"] | attribution.parts["launch"] | attribution.parts["unknown"]
    in_steps = Intervals(typical.start[typical.end > typical.start], typical.end[typical.end > typical.start])
    idle = (idle & in_steps) - view.time_in(Role.OWN_SYNC)
    gaps = []
    for index in np.argsort(idle.starts - idle.ends, kind="stable")[:MAX_GAPS]:
        start, end = int(idle.starts[index]), int(idle.ends[index])
        shares = {part: attribution.parts[part].within(start, end) for part in ("host", "launch", "unknown")}
        cause = max(shares, key=shares.__getitem__)
        if cause == "host":
            cause = max(attribution.host_thread, key=lambda name: attribution.host_thread[name].within(start, end))
        following = np.searchsorted(view.ops.start, end)
        gaps.append(
            Gap(
                step=int(np.searchsorted(steps.windows.end, start, side="right")) + 1,
                duration_us=(end - start) / 1e3,
                cause=cause,
                doing=_doing(steps, start, end),
                before=view.timeline.names[view.ops.name[following]] if following < len(view.ops) else None,
            )
        )
    return gaps


def _doing(steps: Steps, start: int, end: int) -> str:
    """The innermost event that fills most of a gap."""
    view, host = steps.view, steps.view.host
    events = view.events(*(role for role in Role if role != Role.STEP))
    events = events[: np.searchsorted(events, np.searchsorted(host.start, end))]
    events = events[host.end[events] > start]
    overlap = np.minimum(host.end[events], end) - np.maximum(host.start[events], start)
    filling = [
        event
        for event in events[overlap * 2 >= end - start].tolist()
        if not view.timeline.host_name(event).startswith((names.BACKEND_PREFIX, names.PHASE_PREFIX, names.FORWARD))
    ]
    if filling:
        return table_name(view.timeline.host_name(min(reversed(filling), key=lambda e: host.end[e] - host.start[e])))
    short = int((host.kind[events] == Kind.OPERATOR).sum())
    if short > 2:
        return f"{short} short operators and the code between them"
    return "Python outside any operator or range" if view.timeline.has_operators else "host code outside any range"
