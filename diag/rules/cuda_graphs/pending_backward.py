from diag.evidence import SignalKind
from diag.rules.cuda_graphs.misses import graph_evidence, observed_or_predicted
from diag.rules.rule import Effect, Rule, Trial, Verdicts
from diag.rules.run_data import RunData

RULE = Rule(
    code="cudagraph-pending-backward",
    topic="a CUDA graph that never replays",
    meaning="The forward pass runs with gradients on and no backward follows. While an earlier output is alive, torch "
    "cannot reuse the graph's memory, so it never replays. eval() alone does not prevent this.",
    evidence="On a GPU, diag watches torch's graph manager. Without one, it predicts this from a step that leaves "
    "outputs waiting for a backward pass.",
    fix="Run inference under torch.no_grad(), or call torch.compiler.cudagraph_mark_step_begin() before each step.",
    needs_to_rule_out=(graph_evidence,),
    explains=Effect.HOST_TIME,
    trials=(Trial("no-grad"), Trial("mark-step", suits=lambda run, finding: run.accelerator == "cuda")),
)


def find(data: RunData) -> Verdicts:
    message = "Gradients are on and no backward pass follows, so a CUDA graph never replays"
    yield from observed_or_predicted(RULE, data, SignalKind.PENDING_BACKWARD, message)
