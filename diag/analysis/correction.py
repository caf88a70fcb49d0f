"""Takes the profiler's own cost out of a live run's typical step."""

import numpy as np
from msgspec.structs import replace

from diag.analysis.intervals import Intervals
from diag.analysis.steps import Steps
from diag.results import HostSplit, HostThread, Step
from diag.trace.names import LAUNCH_ROLES, Kind, Role
from diag.trace.timeline import distinct

APPROXIMATE_ABOVE = 0.10


def corrected(steps: Steps, step: Step, event_cost_ns: float, launch_cost_ns: float, median_us: float | None) -> Step:
    """Each event costs a calibrated time, charged to what its thread was doing just before it."""
    view, host = steps.view, steps.view.host
    events = steps.during(view.events(*Role))
    events = events[(host.kind[events] <= Kind.ANNOTATION) | host.having(*LAUNCH_ROLES)[events]]
    is_launch = host.having(*LAUNCH_ROLES)[events]
    cost_us = np.where(is_launch, launch_cost_ns, event_cost_ns) / 1e3 / len(steps.typical)
    times = np.where(is_launch, host.start[events], host.start[events] - 1)

    def cost_in(instants: Intervals, among: np.ndarray | bool = True) -> float:
        return float(cost_us[instants.holds(times) & among].sum())

    classes = steps.attribution.host_thread
    thread, idle = step.host_thread.classes(), step.host.classes()
    delaying = _delays_the_device(steps, times)
    from_launch = min(cost_in(classes["launch_calls"], delaying), step.launch_us - step.queued_us)
    from_host = from_thread = 0.0
    for name, instants in classes.items():
        if name in ("compute", "waiting"):
            continue
        taken = min(cost_in(instants), thread[name])
        thread[name] -= taken
        from_thread += taken
        if name in idle:
            taken = min(cost_in(instants, delaying), idle[name])
            idle[name] -= taken
            from_host += taken
    thread["waiting"] += max(from_thread - from_host - from_launch, 0)

    wall_us = step.wall_us - from_host - from_launch
    residual_us = 0.0 if median_us is None else median_us - wall_us
    return replace(
        step,
        wall_us=wall_us,
        launch_us=step.launch_us - from_launch,
        host_us=max(step.host_us - from_host, 0),
        host=HostSplit(**{f"{name}_us": us for name, us in idle.items()}),
        host_thread=HostThread(**{f"{name}_us": us for name, us in thread.items()}),
        residual_us=residual_us,
        profiler_cost_us=from_host + from_launch,
        profiler_in_kernels_us=cost_in(classes["compute"]),
        approximate=median_us is not None and abs(residual_us) > APPROXIMATE_ABOVE * median_us,
    )


def _delays_the_device(steps: Steps, times: np.ndarray) -> np.ndarray | bool:
    """Host time delays the device only where the device ends up waiting for the next launch."""
    view, gaps = steps.view, steps.attribution.gaps
    if not view.is_asynchronous:
        return True
    launches = distinct(view.launch_start)
    awaited = np.isin(launches, view.launch_start[gaps.op[~gaps.queued]])
    return np.append(awaited, awaited[-1])[np.searchsorted(launches, times)]
