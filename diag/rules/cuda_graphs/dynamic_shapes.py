from diag.evidence import SignalKind
from diag.rules.cuda_graphs.misses import graph_evidence, observed_or_predicted
from diag.rules.models import generates_with_transformers
from diag.rules.rule import Rule, Trial, Verdicts
from diag.rules.run_data import RunData

RULE = Rule(
    code="cudagraph-dynamic-shapes",
    topic="recording a CUDA graph for each shape",
    meaning="Each distinct input shape needs its own warm-up, recording and memory.",
    evidence="One compiled region is called with more than eight distinct shapes.",
    fix="Pad or bucket the inputs to a few sizes.",
    needs_to_rule_out=(graph_evidence,),
    trials=(Trial("static-cache", suits=generates_with_transformers),),
)


def find(data: RunData) -> Verdicts:
    message = "Each distinct shape records a CUDA graph of its own"
    yield from observed_or_predicted(RULE, data, SignalKind.MANY_SHAPES, message)
