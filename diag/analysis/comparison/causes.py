"""Splits the difference between two steps into causes that sum to it, and that can be told from noise."""

import math

from diag.analysis.comparison.stats import Difference
from diag.results import NOISE, SAME_WITHIN, Cause, Run, Step
from diag.units import count

# Between two processes, one kind of work varies by more than the whole step does, as memory lies differently.
PART_VARIES_BY = 0.06
_NEGLIGIBLE = 0.005  # of the step
_CLASS_OF = {"launch": "launch_calls"}


def causes_of(baseline: Run, candidate: Run, difference: Difference, on_host: bool) -> list[Cause]:
    assert baseline.step and candidate.step
    a, b = baseline.step, candidate.step
    before, after = _shares(a, on_host), _shares(b, on_host)
    # A candidate's time is at the baseline's pace only if its evidence has the baseline's rounds.
    pace = (difference.baseline + difference.delta) / (candidate.time_us() or 1)
    low, high = difference.interval or (0.0, 0.0)
    details = _details(baseline, candidate, after["guards"] > before["guards"])
    causes = []
    for name in before:
        delta_us, largest_us = after[name] * pace - before[name], max(before[name], after[name])
        key = _CLASS_OF.get(name, name) if on_host else name
        sampling_us = math.hypot(*(step.share_margins.get(key, 0) * step.wall_us for step in (a, b)))
        timing_us = (high - low) / 2 * min(before[name], after[name]) / difference.baseline
        process_us = (PART_VARIES_BY if baseline.timing else SAME_WITHIN) * largest_us
        causes.append(
            Cause(
                name=name,
                delta_us=delta_us,
                margin_us=math.hypot(sampling_us, timing_us, process_us),
                detail=details.get(name, ""),
            )
        )
    left_us = difference.delta - sum(cause.delta_us for cause in causes)
    margin_us = max((high - low) / 2, SAME_WITHIN * difference.baseline)
    causes.append(Cause(name="residual", delta_us=left_us, margin_us=margin_us, detail=details["residual"]))
    return _with_noise_folded(causes, difference)


def _with_noise_folded(causes: list[Cause], difference: Difference) -> list[Cause]:
    """Where the steps are the same, only changes large enough to be a verdict of their own can have cancelled."""
    is_same = difference.verdict() == "same"
    floor_us = (SAME_WITHIN if is_same else _NEGLIGIBLE) * difference.baseline
    clear = [cause for cause in causes if abs(cause.delta_us) > max(cause.margin_us or 0, floor_us)]
    directions = {cause.delta_us > 0 for cause in clear if cause.name != "residual"}
    if is_same and len(directions) < 2 and any(cause.name == "residual" for cause in clear):
        clear = []  # what only the residual cancels was in a trace, and not in the timed steps
    clear.sort(key=lambda cause: -cause.delta_us * math.copysign(1, difference.delta))
    folded = [cause for cause in causes if cause not in clear]
    rest_us = sum(cause.delta_us for cause in folded)
    if math.isclose(rest_us, 0, abs_tol=1e-6):
        return clear
    return [*clear, Cause(name=NOISE, delta_us=rest_us, detail="changes too small to tell from noise")]


def _shares(step: Step, on_host: bool) -> dict[str, float]:
    if on_host:
        classes = step.host_thread.classes()
        classes["launch"] = classes.pop("launch_calls")
        return classes
    parts = step.parts()
    del parts["host"]
    return parts | step.host.classes()


def _details(baseline: Run, candidate: Run, has_more_guards: bool) -> dict[str, str]:
    assert baseline.step and candidate.step
    a, b = baseline.step, candidate.step
    details = {
        "guards": (candidate if has_more_guards else baseline).guards or "",
        "waiting": "the host waits for the device",
        "unknown": "idle time that the trace does not explain",
        "unclassified": "host time in a trace without operators",
        "residual": "the traced steps differ from the timed steps by this much",
    }
    if launches := round(b.launches - a.launches):
        details["launch"] = f"{count(abs(launches))} {'more' if launches > 0 else 'fewer'} launch calls"
    if a.kernels != b.kernels:
        details["kernel"] = f"{count(a.kernels)} kernels per step became {count(b.kernels)}"
    return details
