from diag.evidence import SignalKind
from diag.rules.cuda_graphs.misses import observed_or_predicted, require_graph_evidence
from diag.rules.rule import Rule, Verdicts
from diag.rules.run_data import RunData

RULE = Rule(
    code="cudagraph-dynamic-shapes",
    meaning="Each distinct input shape needs its own warm-up, recording and memory.",
    evidence="More than eight distinct shapes in one compiled region.",
    fix="Pad or bucket the inputs to a few sizes.",
)


def find(data: RunData) -> Verdicts:
    message = "Each distinct shape records a CUDA graph of its own"
    yield from observed_or_predicted(RULE, data, SignalKind.MANY_SHAPES, message)
    require_graph_evidence(data)
