from diag.evidence import SignalKind
from diag.rules.cuda_graphs.misses import graphs_really_run, observed_or_predicted
from diag.rules.rule import Rule, Verdicts
from diag.rules.run_data import RunData

RULE = Rule(
    code="cudagraph-cpu-tensor",
    topic="a CPU tensor that prevents a CUDA graph",
    meaning="Compiled code works on a CPU tensor, which no CUDA graph can hold. The graph is split or skipped.",
    evidence="On a real or simulated GPU, torch reports that it skipped or partitioned the graph. Without one, diag "
    "predicts it only where the line names the CPU, or makes a tensor with no device and then moves it.",
    fix="Keep the tensor on the GPU, or move that work out of the compiled code.",
    needs_to_rule_out=(graphs_really_run,),
)


def find(data: RunData) -> Verdicts:
    message = "A CPU tensor is used, which splits or prevents a CUDA graph"
    yield from observed_or_predicted(RULE, data, SignalKind.CPU_TENSOR, message)
