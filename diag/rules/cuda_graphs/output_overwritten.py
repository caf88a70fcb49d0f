from diag.evidence import SignalKind
from diag.rules.cuda_graphs.misses import observed_or_predicted, require_graph_evidence
from diag.rules.rule import Rule, Verdicts
from diag.rules.run_data import RunData

RULE = Rule(
    code="cudagraph-output-overwritten",
    meaning="A graph's output lives in the graph's own memory, and the next replay writes over it. Reading it later "
    "raises an error, or silently gives the newer values.",
    evidence="torch's error on a GPU. Predicted from outputs that are still referenced when the next call begins.",
    fix="Call .clone() on the output, outside the compiled code, before keeping it.",
)


def find(data: RunData) -> Verdicts:
    message = "An output is kept past the next call, which a CUDA graph overwrites"
    yield from observed_or_predicted(RULE, data, SignalKind.OUTPUT_OVERWRITTEN, message)
    require_graph_evidence(data)
