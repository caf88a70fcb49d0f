from diag.analysis.breakdown.cuda_graphs import graphed_share, has_whole_graphs, is_graphed, ungraphed_kernels
from diag.analysis.steps.typical import Steps
from diag.analysis.timeline.intervals import Intervals
from diag.evidence import SignalKind
from diag.results import Finding
from diag.rules.cuda_graphs.misses import (
    graphs_really_run,
    miss_signals,
    observed_or_predicted,
    or_cuda_trace,
)
from diag.rules.rule import Magnitude, Rule, Verdicts
from diag.rules.run_data import RunData
from diag.units import count

RULE = Rule(
    code="cudagraph-partial",
    topic="launching kernels outside the CUDA graphs",
    meaning="Only some of the step's kernels run inside CUDA graphs. The rest are launched one by one.",
    evidence="Over 10% of the kernels run outside graphs, not counting the copies of a graph's inputs, or torch "
    "partitioned a region. The cost is the idle time before those kernels.",
    fix="Capture the rest of the step in a CUDA graph too. In training, that includes the loss and the optimizer.",
    needs_to_rule_out=(or_cuda_trace(graphs_really_run),),
)


def find(data: RunData) -> Verdicts:
    message = "Part of the region runs outside its CUDA graphs"
    yield from observed_or_predicted(RULE, data, SignalKind.GRAPH_PARTITION, message)
    steps = data.traced or data.stacks
    if steps:
        yield Magnitude(steps.per_step(ungraphed_kernels(steps).sum()))
    # A miss that torch reported is the cause of these kernels, and has its own finding, line and fix.
    if steps and graphed_share(steps) > 0 and not is_graphed(steps) and not miss_signals(data):
        yield _kernels_outside(data, steps)


def spans(steps: Steps) -> Intervals:
    ops = steps.view.ops.take(ungraphed_kernels(steps))
    return Intervals.of(ops.start, ops.end)


def _kernels_outside(data: RunData, steps: Steps) -> Finding:
    outside, gaps = ungraphed_kernels(steps), steps.attribution.gaps
    before = outside[gaps.op]
    idle = Intervals(gaps.start[before], gaps.end[before]) & steps.attribution.avoidable_idle()
    what = "kernel time is" if has_whole_graphs(steps) else "compute kernels are"
    return RULE.finding(
        f"Only {graphed_share(steps):.0%} of {what} inside CUDA graphs; "
        f"{count(steps.per_step(outside.sum()))} kernels per step are launched one by one.",
        cost_us=steps.device_us(idle - steps.warm_up) if data.traced and not data.run.simulated else None,
    )
