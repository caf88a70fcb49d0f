from diag.evidence import SignalKind
from diag.rules.cuda_graphs.misses import (
    graphs_really_run,
    miss_signals,
    observed_or_predicted,
)
from diag.rules.rule import Effect, Rule, Verdicts
from diag.rules.run_data import RunData
from diag.units import plural

RULE = Rule(
    code="cudagraph-skipped",
    topic="running without a CUDA graph",
    meaning="A compiled region runs without a CUDA graph, for a reason that has no code of its own.",
    evidence="torch reports that it skipped the graph, or calls after warm-up replay no graph.",
    fix="Undo the setting or construct that the message names. TORCH_LOGS=cudagraphs prints more.",
    needs_to_rule_out=(graphs_really_run,),
    explains=Effect.HOST_TIME,
)


def find(data: RunData) -> Verdicts:
    message = "The region runs without a CUDA graph"
    yield from observed_or_predicted(RULE, data, SignalKind.GRAPH_SKIP, message)
    for region in [] if miss_signals(data) else data.evidence.graphs.graph_calls:
        if missed := sum(calls for state, calls in region.steady_calls.items() if state != "replay"):
            why = "; ".join(region.reasons) or "torch gave no reason"
            message = (
                f"{plural(missed, 'call')} of region {region.region} after warm-up replayed no CUDA graph ({why})."
            )
            yield RULE.finding(message, region.at, per_step=missed / max(data.evidence.graphs.observed_steps, 1))
