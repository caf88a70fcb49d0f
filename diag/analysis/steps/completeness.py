"""Checks a GPU's trace against itself. Real profilers lose records and run late, and do not say so."""

from dataclasses import dataclass

import numpy as np

from diag.analysis.steps.typical import Steps
from diag.analysis.timeline.device_view import DeviceView, all_devices
from diag.analysis.timeline.host_classes import blocking_calls
from diag.analysis.timeline.intervals import Intervals
from diag.trace import names
from diag.trace.names import LAUNCH_ROLES, Role
from diag.trace.timeline import Ints, Mask

LOST_KERNELS_SHARE = 0.01
IDLE_IN_SYNC_NS = 100_000  # a sync returns within microseconds of the last kernel's end
IDLE_IN_SYNC_SHARE = 0.25  # of a step
LATE_CLOCK_NS = 20_000  # beyond the rounding of old traces, and the usual drift


@dataclass(frozen=True)
class LostLaunches:
    lost: int
    of: int
    are_graph_launches: bool


def lost_launches(view: DeviceView) -> LostLaunches | None:
    """Launches that have no kernel record, where they are too many to ignore."""
    timeline = view.timeline
    launches = view.named(view.events(*LAUNCH_ROLES), timeline.names_where(names.KERNEL_LAUNCH))
    launches = launches[~_run_no_kernel_that_counts(view, launches)]
    if not len(launches):
        return None
    answered = timeline.ops.launch[timeline.ops.launch >= 0]
    # One launch may be recorded as a runtime call with a driver call inside it.
    outer = view.outermost(launches)
    served = np.isin(outer, view.enclosing(launches[np.isin(launches, answered)], outer))
    # The last launches may simply not have run when recording stopped, but not before a sync that returned.
    finished = view.host.start[view.events(Role.SYNC)].max(initial=0)
    lost = outer[((outer < answered.max(initial=-1)) | (view.host.start[outer] < finished)) & ~served]
    if len(lost) <= LOST_KERNELS_SHARE * len(outer):
        return None
    return LostLaunches(len(lost), len(outer), bool((view.host.role[lost] == Role.GRAPH_LAUNCH).all()))


def _run_no_kernel_that_counts(view: DeviceView, launches: Ints) -> Mask:
    """A launch that is captured into a graph runs none, and diag's own spare kernels are there to be lost."""
    begins, ends = (
        view.named(view.events(Role.API), view.timeline.names_where(call))
        for call in (names.BEGIN_CAPTURE, names.END_CAPTURE)
    )
    capturing = np.searchsorted(begins, launches) > np.searchsorted(ends, launches)
    start_up = view.covered(view.named(view.events(Role.OWN_RANGE), view.timeline.names_where(names.START_UP.__eq__)))
    return capturing | (view.time_in(Role.COMPILE) | start_up).holds(view.host.start[launches])


def idle_in_syncs_us(steps: Steps) -> float:
    """How long the host waits, in most steps, for a GPU that shows no work. Zero unless that is much of the step."""
    view = steps.view
    if not view.is_asynchronous or view.is_simulated or not len(syncs := steps.during(blocking_calls(view))):
        return 0.0
    ops, syncs = all_devices(view).ops, view.outermost(syncs)
    starts, ends = view.host.start[syncs], view.host.end[syncs]
    idle = ends - starts - (Intervals.of(ops.start, ops.end) | steps.warm_up).within(starts, ends)
    is_long = (idle > IDLE_IN_SYNC_NS) & (view.host.role[syncs] == Role.SYNC) & (2 * idle > ends - starts)
    by_step = np.bincount(steps.typical.marker_of(starts), idle * is_long, len(steps.typical))
    usual_us = float(np.quantile(by_step, 0.5, method="lower")) / 1e3
    return usual_us if usual_us > IDLE_IN_SYNC_SHARE * steps.wall_us else 0.0


def clock_lateness_us(view: DeviceView) -> float:
    """No operation can end after the sync that waited for it has returned. Where most do, the GPU's clock is late."""
    syncs = view.events(Role.SYNC)
    if not (view.is_asynchronous and len(syncs)) or view.is_simulated:
        return 0.0
    order, launched_at = view.by_launch
    position = np.searchsorted(launched_at, view.host.start[syncs]) - 1
    syncs, last = syncs[position >= 0], order[position[position >= 0]]
    waits_for_all = view.timeline.names_where(names.DEVICE_SYNC)[view.host.name[syncs]] & (
        len(view.timeline.devices) == 1
    )
    waits_for_copy = view.timeline.names_where(names.COPY_TO_HOST)[view.ops.name[last]]
    waits_for_copy &= view.timeline.names_where(names.STREAM_SYNC)[view.host.name[syncs]]
    is_known = (waits_for_all | waits_for_copy) & (view.ops.launch[last] >= 0)
    late_ns = (view.ops.end[last] - view.host.end[syncs])[is_known][np.unique(last[is_known], return_index=True)[1]]
    usual_ns = float(np.median(late_ns)) if len(late_ns) else 0.0
    return usual_ns / 1e3 if usual_ns > LATE_CLOCK_NS else 0.0
