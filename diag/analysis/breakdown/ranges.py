"""A trace's time in each named range, and in each labelled part of a pipeline."""

import numpy as np

from diag.analysis.steps.typical import Steps
from diag.analysis.steps.windows import Windows, windows_of
from diag.analysis.timeline.device_view import DeviceView
from diag.analysis.timeline.intervals import Intervals
from diag.results import RangeRow
from diag.trace import names
from diag.trace.names import Role

MAX_RANGES = 20


def by_range(steps: Steps) -> list[RangeRow]:
    """The longest named ranges over the whole trace, each with the device work that it launched."""
    view, host = steps.view, steps.view.host
    ranges = np.flatnonzero(host.having(Role.RANGE) & view.in_process)
    totals = np.bincount(host.name[ranges], host.end[ranges] - host.start[ranges])
    rows = []
    for name in np.argsort(-totals, kind="stable")[: min(MAX_RANGES, np.count_nonzero(totals))]:
        windows = _past_backlog(view, windows_of(view, ranges[host.name[ranges] == name], ""))
        rows.append(RangeRow(name=view.timeline.names[name], count=len(windows), **steps.parts_over(windows)))
    return sorted(rows, key=lambda row: (-row.wall_us, row.name))


def _past_backlog(view: DeviceView, windows: Windows) -> Windows:
    """A host that runs ahead opens a range while the device is still on earlier work, which is not the range's."""
    order, launched = view.by_launch
    first, past = (np.searchsorted(launched, edge) for edge in (windows.marker_start, windows.marker_end))
    own = (first < past) & (first > 0)
    earlier_done = np.maximum.accumulate(view.ops.end[order])[first[own] - 1]
    begins = np.minimum(earlier_done, view.ops.start[order[first[own]]])
    windows.start[own] = np.clip(begins, windows.start[own], windows.end[own])
    return windows


def components(steps: Steps) -> dict[str, float]:
    """Time in each labelled part of a pipeline: on a GPU, that of the kernels it launched."""
    view, found = steps.view, {}
    for name in np.flatnonzero(view.timeline.names_where(lambda text: text.startswith(names.COMPONENT_PREFIX))):
        inside = view.covered(np.flatnonzero(view.host.name == name))
        launched = inside.holds(view.launch_start)
        on_device = Intervals.of(view.ops.start[launched], view.ops.end[launched])
        label = view.timeline.names[name].removeprefix(names.COMPONENT_PREFIX)
        found[label] = steps.device_us(on_device) if view.is_asynchronous else steps.host_us(inside)
    return found
