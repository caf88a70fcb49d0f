from diag.evidence import SignalKind
from diag.rules.cuda_graphs.misses import miss_signals, observed_or_predicted, require_graph_evidence
from diag.rules.rule import Rule, Verdicts
from diag.rules.run_data import RunData
from diag.units import plural

RULE = Rule(
    code="cudagraph-skipped",
    meaning="A compiled region runs without a CUDA graph, for a reason that has no code of its own.",
    evidence="torch's skip message, or steady calls that reach no graph.",
    fix="Undo the setting or construct that the message names. TORCH_LOGS=cudagraphs prints more.",
)


def find(data: RunData) -> Verdicts:
    message = "The region runs without a CUDA graph"
    yield from observed_or_predicted(RULE, data, SignalKind.GRAPH_SKIP, message)
    for region in [] if miss_signals(data) else data.evidence.graph_calls:
        if missed := sum(calls for state, calls in region.steady_calls.items() if state != "replay"):
            why = "; ".join(region.reasons) or "torch gave no reason"
            message = f"{plural(missed, 'steady call')} of region {region.region} replayed no CUDA graph ({why})."
            yield RULE.finding(message, region.at, per_step=missed / max(data.evidence.observed_steps, 1))
    require_graph_evidence(data, predictable=False)
