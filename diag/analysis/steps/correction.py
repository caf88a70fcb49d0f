"""Takes the profiler's overhead, and the machine's drift, out of a live run's trace.

The result is the same trace on another clock, so every table, cost and prediction made from it agrees with the step.
Time is taken out only where the host was holding the step up. An accelerator's operations keep their durations.
"""

import statistics
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from msgspec import structs

from diag.analysis.steps.typical import Steps
from diag.analysis.steps.windows import Windows, windows_of
from diag.analysis.timeline.device_view import DeviceView
from diag.analysis.timeline.intervals import Intervals
from diag.evidence import Evidence
from diag.results import HostThread, Step
from diag.trace import names
from diag.trace.names import LAUNCH_ROLES, Kind
from diag.trace.timeline import DeviceOps, HostEvents, Ints, distinct

APPROXIMATE_ABOVE = 0.10  # of the step, for the residual
FAR_DRIFT = 0.25  # host work that changes pace by more may not change evenly
# A script's traced steps are other steps than its timed ones. More than this is their own work, and not overhead.
CALIBRATION_MARGIN = 5
_KEPT_SHARE = 0.05  # of the shortest stretches, so that events stay nested
_BISECTIONS = 30
Spans = TypeVar("Spans", HostEvents, DeviceOps, Windows)


@dataclass(frozen=True)
class _Target:
    """What a typical step should spend in some instants once the overhead is gone, and before any drift."""

    instants: Intervals
    us: float


@dataclass(frozen=True)
class Corrected:
    steps: Steps
    step: Step


def corrected(steps: Steps, evidence: Evidence, median_us: float | None) -> Corrected:
    recorded, light = steps.typical_step(), _light_steps(steps)
    untraced_us = _untraced_us(steps, evidence, median_us)
    # The light pass has nearly the untraced step's split. The full trace only says what the host's share consists of.
    reference = light.typical_step() if light else recorded
    overhead_us = _light_overhead_us(light, evidence) if light else max(recorded.wall_us - untraced_us, 0)
    targets = _targets(steps, reference, overhead_us)
    host_us = sum(target.us for target in targets)
    follows_host = not steps.view.is_asynchronous or reference.is_paced_by_host()
    drift_us = 0.0
    if median_us and evidence.tracing.turns and follows_host:
        # A pause among the untraced steps passes for a slower pace, so drift never takes the trace below the median.
        drift_us = max(median_us - untraced_us, min(median_us - (reference.wall_us - overhead_us), 0))
    pace = max(1 + drift_us / host_us, _KEPT_SHARE) if host_us else 1.0

    on_new_clock, removed_us = _warped(steps, targets, pace)
    step = on_new_clock.typical_step()
    step.profiler_cost_us, step.drift_us = removed_us, step.wall_us - recorded.wall_us + removed_us
    if light:
        step.queued_us = min(reference.queued_us, step.launch_us)
    if not follows_host:
        step.host_thread = _without_hidden_overhead(step, _hidden_overhead_us(steps, step, light, evidence))
    if median_us:
        step.residual_us = median_us - step.wall_us
        step.approximate = abs(step.residual_us) > APPROXIMATE_ABOVE * median_us or abs(pace - 1) > FAR_DRIFT
    return Corrected(on_new_clock, step)


def _light_steps(steps: Steps) -> Steps | None:
    view = steps.view
    markers = np.flatnonzero(view.timeline.names_where(names.LIGHT_STEP.__eq__)[view.host.name])
    if not (len(markers) and view.is_asynchronous):
        return None
    light = Steps(view, steps.attribution, windows_of(view, markers, "diag's light ranges"), steps.cycle)
    return light if (light.op_step >= 0).any() else None


def _beside_us(steps: Steps, evidence: Evidence) -> float:
    """The untraced time of these typical steps, from the steps that ran in the same turns."""
    of_step = [turn.untraced_us for turn in evidence.tracing.turns for _ in range(turn.steps)]
    return statistics.fmean(of_step[min(row, len(of_step) - 1)] for row in steps.typical_rows)


def _untraced_us(steps: Steps, evidence: Evidence, median_us: float | None) -> float:
    if evidence.tracing.turns:
        return _beside_us(steps, evidence)
    calibrated_us = _calibrated_us(steps, evidence)
    if median_us is None:
        return steps.wall_us - calibrated_us
    return max(median_us, steps.wall_us - CALIBRATION_MARGIN * calibrated_us)


def _light_overhead_us(light: Steps, evidence: Evidence) -> float:
    return max(light.wall_us - _beside_us(light, evidence), 0)


def _calibrated_us(steps: Steps, evidence: Evidence) -> float:
    host = steps.view.host
    events = len(steps.during(np.flatnonzero(host.kind <= Kind.ANNOTATION)))
    launches = len(steps.during(steps.view.events(*LAUNCH_ROLES)))
    return steps.per_step(events * evidence.tracing.event_cost_ns + launches * evidence.tracing.launch_cost_ns) / 1e3


def _targets(steps: Steps, reference: Step, overhead_us: float) -> list[_Target]:
    view, parts = steps.view, steps.attribution.parts
    if not view.is_asynchronous:  # the host runs the kernels too, and the profiler's events lie inside them
        return [_Target(Intervals.of([view.extent[0]], [view.extent[1]]), max(reference.wall_us - overhead_us, 0))]
    avoidable_us = reference.avoidable_idle_us()
    kept = max(1 - overhead_us / avoidable_us, 0) if avoidable_us > 0 else 1
    launch_us = (reference.launch_us - reference.queued_us) * kept + reference.queued_us
    queued = steps.attribution.queued
    return [
        _Target(parts["launch"] - queued, max(launch_us - steps.device_us(queued), 0)),
        _Target(parts["host"], reference.host_us * kept),
    ]


def _warped(steps: Steps, targets: list[_Target], pace: float) -> tuple[Steps, float]:
    """The steps on the new clock, and the overhead that was taken out of each."""
    view, host, ops, typical = steps.view, steps.view.host, steps.view.timeline.ops, steps.typical
    edges = [edge for target in targets for edge in (target.instants.starts, target.instants.ends)]
    times = distinct(np.concatenate([host.start, host.end, ops.start, ops.end, *edges]))
    lengths = np.diff(times).astype(float)
    is_typical, removed_ns = Intervals.of(typical.start, typical.end).holds(times[:-1]), 0.0
    for target in targets:
        rows = target.instants.holds(times[:-1])
        wanted_ns = target.us * 1e3 * len(typical)
        cost_ns = _cost_per_stretch(lengths[rows & is_typical], wanted_ns)
        removed_ns += _overhead(lengths[rows & is_typical], cost_ns).sum()
        lengths[rows] = (lengths[rows] - _overhead(lengths[rows], cost_ns)) * pace
    new_times = times[0] + np.append(0, np.cumsum(lengths))

    def on_new_clock(instants: Ints) -> Ints:
        return np.rint(np.interp(instants, times, new_times)).astype(np.int64)

    def moved(table: Spans) -> Spans:
        return replace(table, start=on_new_clock(table.start), end=on_new_clock(table.end))

    allocations = replace(view.timeline.allocations, start=on_new_clock(view.timeline.allocations.start))
    timeline = replace(view.timeline, host=moved(host), ops=moved(ops), allocations=allocations)
    new_view = DeviceView(timeline, view.device, moved(view.ops))
    markers: dict[str, Any] = {
        name: on_new_clock(getattr(steps.windows, name)) for name in ("marker_start", "marker_end", "range_start")
    }
    return steps.seen_in(new_view, replace(moved(steps.windows), **markers)), steps.per_step(removed_ns) / 1e3


def _overhead(lengths: np.ndarray, cost_ns: float) -> np.ndarray:
    return np.minimum(lengths * (1 - _KEPT_SHARE), cost_ns)


def _cost_per_stretch(lengths: np.ndarray, total_ns: float) -> float:
    """The profiler costs the same at each event's start and end, so every stretch between two of those loses alike.

    A long stretch, such as a sleep or a product, then keeps nearly all its time.
    """
    low, high = 0.0, float(lengths.max(initial=0))
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if (lengths - _overhead(lengths, middle)).sum() > total_ns else (low, middle)
    return low


def _busy_us(thread: HostThread) -> float:
    return sum(thread.classes().values()) - thread.waiting_us


def _hidden_overhead_us(steps: Steps, step: Step, light: Steps | None, evidence: Evidence) -> float:
    if light:
        return max(_busy_us(step.host_thread) - _busy_us(light.typical_step().host_thread), 0)
    return max(_calibrated_us(steps, evidence) - step.profiler_cost_us, 0)


def _without_hidden_overhead(step: Step, overhead_us: float) -> HostThread:
    """Behind a busy device the overhead delays nothing. Without it, the host would wait that much longer."""
    thread, busy_us = step.host_thread, _busy_us(step.host_thread)
    kept = max(1 - overhead_us / busy_us, 0) if busy_us else 1
    shrunk = HostThread(**{f"{name}_us": us * kept for name, us in thread.classes().items()})
    return structs.replace(shrunk, waiting_us=thread.waiting_us + busy_us * (1 - kept))
