from diag.evidence import SignalKind
from diag.rules.cuda_graphs.misses import graph_evidence, observed_or_predicted
from diag.rules.rule import Effect, Rule, Verdicts
from diag.rules.run_data import RunData

RULE = Rule(
    code="cudagraph-mutated-input",
    topic="an in-place change that prevents a CUDA graph",
    meaning="Compiled code changes one of its inputs in place. A graph would change only its own copy, so torch does "
    "not use one. Parameters and buffers are exempt.",
    evidence="On a GPU, torch reports that it skipped the graph. Without one, diag predicts it from the inputs that "
    "the traced graph changes.",
    fix="Use the out-of-place form, or register the tensor as a buffer, or mark it with "
    "torch._dynamo.mark_static_address.",
    needs_to_rule_out=(graph_evidence,),
    explains=Effect.HOST_TIME,
)


def find(data: RunData) -> Verdicts:
    message = "An input is changed in place, so the region gets no CUDA graph"
    yield from observed_or_predicted(RULE, data, SignalKind.MUTATED_INPUT, message)
