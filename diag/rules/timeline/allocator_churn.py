import numpy as np

from diag.analysis.steps.typical import Steps
from diag.analysis.timeline.intervals import Intervals
from diag.rules import needs
from diag.rules.host.debug_mode import modes_in_trace
from diag.rules.rule import Effect, Magnitude, Rule, Verdicts
from diag.rules.run_data import RunData
from diag.trace.names import Role
from diag.units import count

RULE = Rule(
    code="allocator-churn",
    topic="allocating and freeing GPU memory",
    meaning="Steady steps ask the driver for memory and give it back, which is slow and waits for the GPU.",
    evidence="Most steps both allocate and free memory, and that takes over 1% of the step. On a simulated GPU "
    "they are only counted.",
    fix="Remove calls to torch.cuda.empty_cache(). If memory is tight, set "
    "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
    needs=(needs.host_times, needs.cuda, needs.launch_calls),
    explains=Effect.HOST_TIME,
)
CHURN_SHARE = 0.01  # low, since a steady step needs none
_UNCACHED_FIX = "Turn the caching allocator back on, as the debug-mode finding describes."


def find(data: RunData) -> Verdicts:
    steps = data.steps
    view = steps.view
    allocations, frees = (steps.during(view.events(role)) for role in (Role.ALLOCATE, Role.FREE))
    allocating, freeing = (steps.typical.marker_of(view.host.start[calls]) for calls in (allocations, frees))
    if len(np.intersect1d(allocating, freeing)) < max(2, len(steps.typical) / 2):
        return
    yield Magnitude(steps.per_step(len(frees)))
    cost_us = steps.device_us(view.time_in(Role.ALLOCATE, Role.FREE) & steps.attribution.avoidable_idle())
    if data.run.simulated or cost_us > CHURN_SHARE * steps.wall_us:
        is_uncached = "no-caching" in modes_in_trace(steps)
        message = (
            f"Each step makes {count(steps.per_step(len(allocations)))} driver allocations and "
            f"{count(steps.per_step(len(frees)))} frees."
        )
        message += " Only a real GPU shows what that costs." if data.run.simulated else ""
        at = data.commonest_line(frees)
        yield RULE.finding(
            message,
            at,
            cost_us=None if data.run.simulated else cost_us,
            per_step=steps.per_step(len(frees)),
            fix=_UNCACHED_FIX if is_uncached else None,
            follows_from="debug-mode" if is_uncached else None,
        )


def spans(steps: Steps) -> Intervals:
    return steps.view.time_in(Role.ALLOCATE, Role.FREE)
