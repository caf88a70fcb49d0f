from diag.evidence import SignalKind
from diag.rules.cuda_graphs.misses import graph_evidence, observed_or_predicted
from diag.rules.rule import Rule, Verdicts
from diag.rules.run_data import RunData

RULE = Rule(
    code="cudagraph-incompatible-op",
    topic="an operator that no CUDA graph can hold",
    meaning="An operator cannot be captured, usually because it reads a value back or its output's size depends on the "
    "data. The graph is split or skipped.",
    evidence="On a GPU, torch reports that it skipped or partitioned the graph. Without one, diag predicts it by "
    "applying torch's own test to the traced graph.",
    fix="Use a fixed-size form, such as torch.where or masked_fill in place of boolean indexing.",
    needs_to_rule_out=(graph_evidence,),
)


def find(data: RunData) -> Verdicts:
    message = "An operator cannot be captured, which splits or prevents a CUDA graph"
    yield from observed_or_predicted(RULE, data, SignalKind.INCOMPATIBLE_OP, message)
