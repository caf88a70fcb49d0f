from diag.evidence import SignalKind
from diag.rules.cuda_graphs.misses import graph_evidence, observed_or_predicted
from diag.rules.models import generates_with_transformers
from diag.rules.rule import Rule, Trial, Verdicts
from diag.rules.run_data import RunData

RULE = Rule(
    code="cudagraph-output-overwritten",
    topic="an output that a CUDA graph overwrites",
    meaning="A graph's output lives in the graph's own memory, and the next replay writes over it. Reading it later "
    "raises an error, or silently gives the newer values.",
    evidence="On a GPU, torch raises an error. Without one, diag predicts it from outputs that are still referenced "
    "when the next call begins.",
    fix="Call .clone() on the output, outside the compiled code, before keeping it.",
    needs_to_rule_out=(graph_evidence,),
    trials=(Trial("static-cache", suits=generates_with_transformers),),
)


def find(data: RunData) -> Verdicts:
    message = "An output is kept past the next call, and a CUDA graph overwrites it then"
    yield from observed_or_predicted(RULE, data, SignalKind.OUTPUT_OVERWRITTEN, message)
