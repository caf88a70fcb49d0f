import re

from diag.analysis.breakdown.phases import phase_times
from diag.analysis.steps.typical import Steps
from diag.analysis.timeline.events import optimizer_steps
from diag.analysis.timeline.intervals import Intervals
from diag.evidence import Location
from diag.rules import needs
from diag.rules.rule import Magnitude, Rule, Verdicts
from diag.rules.run_data import RunData
from diag.trace import names
from diag.trace.names import Role
from diag.units import duration, size

RULE = Rule(
    code="exposed-communication",
    topic="communication that no computation overlaps",
    meaning="Collectives run while no compute kernel does. That time is transfer, or waiting for a later rank.",
    evidence="Such time is over 15% of the step. Only several ranks' traces can tell transfer from waiting.",
    fix="Overlap the collectives with computation, or give each rank more work between them.",
    needs=(needs.kernel_times,),
)
EXPOSED_SHARE = 0.15  # the last gradients' collective can never be hidden
_SHARDED = "Prefetch the next layer's parameters, reduce in bfloat16, or shard only within a node (hybrid sharding)."
_ALL_REDUCE = re.compile("^c10d::allreduce")
_COMPRESS = "If the gradients are float32, send them in 16 bits with DDP's bf16_compress_hook."
_NO_SYNC = "Run the forward and the backward pass of all but the last micro-batch inside `with model.no_sync():`."
_FIXES = {
    (
        "all_reduce",
        False,
    ): "If the model is split over GPUs, split it over fewer, or only over those that share NVLink.",
    ("all_gather", True): _SHARDED,
    ("reduce_scatter", True): _SHARDED,
    ("send_recv", True): "In a pipeline, use more micro-batches, and even out the stages.",
}


def find(data: RunData) -> Verdicts:
    steps, step = data.steps, data.step
    yield Magnitude(step.communication_us)
    if step.communication_us <= EXPOSED_SHARE * step.wall_us:
        return
    share = step.communication_us / step.wall_us
    message, fix = f"Collectives run without overlapping any computation for {share:.0%} of the step.", None
    at = data.kernels_named(names.COLLECTIVE_KERNEL)[1]
    if data.run.collectives:
        worst = data.run.collectives[0]
        amount = f" of {size(worst.bytes)}" if worst.bytes else ""
        message += f" Most of that is {worst.name}{amount} ({duration(worst.exposed_us)})."
        trains = any(name.startswith((names.BACKWARD_PREFIX, "Optimizer.")) for name in steps.view.timeline.names)
        fix = _FIXES.get((worst.name, trains)) if steps.view.timeline.has_operators else None
        if trains and worst.name == "all_reduce" and steps.view.timeline.has_operators:
            more, fix, at = _of_gradients(data, at)
            message += more
    yield RULE.finding(message, at, cost_us=step.communication_us, fix=fix)


def _of_gradients(data: RunData, at: Location) -> tuple[str, str, Location]:
    """What more there is to say, the fix, and where it goes."""
    steps, view, no_sync = data.steps, data.steps.view, data.evidence.code.set_at.get("no_sync")
    passes, updates = phase_times(steps)["backward"], len(steps.during(optimizer_steps(view)))
    accumulating, reducing = (
        (view.covered(steps.during(view.named(view.events(Role.DISPATCH), view.timeline.names_where(name)))))
        .within(passes.starts, passes.ends)
        .astype(bool)
        .sum()
        for name in (names.ACCUMULATES, _ALL_REDUCE)
    )
    if not updates or accumulating < 2 * updates:
        return "", f"Raise the batch size of each rank, or accumulate gradients over several batches. {_COMPRESS}", at
    if reducing < accumulating:
        return "", f"Raise the batch size of each rank. {_COMPRESS}", at
    each = f"each of the {accumulating / updates:g} micro-batches still all-reduces."
    if no_sync:
        return f" no_sync() has no effect here: {each}", f"DDP decides during the forward pass. {_NO_SYNC}", no_sync
    return f" Gradients accumulate, and {each}", _NO_SYNC, at


def spans(steps: Steps) -> Intervals:
    return steps.attribution.parts["communication"]
