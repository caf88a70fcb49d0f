import numpy as np

from diag.analysis.breakdown.cuda_graphs import graph_recordings
from diag.analysis.steps.typical import Steps
from diag.evidence import SignalKind
from diag.rules.cuda_graphs.misses import graph_evidence, observed_or_predicted, or_cuda_trace
from diag.rules.rule import Effect, Rule, Verdicts
from diag.rules.run_data import RunData

RULE = Rule(
    code="cudagraph-rerecord",
    topic="recording CUDA graphs again",
    meaning="A graph is recorded again when it should replay. When a parameter's address changes, torch does this "
    "without a warning and without a limit.",
    evidence="On a GPU, diag watches torch's graph manager, and in a trace it finds recordings in several steps. "
    "Without a GPU, it predicts this from parameter and buffer addresses that change between steps.",
    fix="Update parameters and buffers in place, with copy_(), and keep the order of calls the same.",
    needs_to_rule_out=(or_cuda_trace(graph_evidence),),
    explains=Effect.HOST_TIME,
)


def find(data: RunData) -> Verdicts:
    message = "The CUDA graph is recorded again, not replayed"
    yield from observed_or_predicted(RULE, data, SignalKind.RERECORD, message)
    explained = data.signals(SignalKind.RERECORD, SignalKind.PENDING_BACKWARD, SignalKind.MANY_SHAPES)
    if data.traced and not explained:
        yield from _seen_in_trace(data.steps)


def _seen_in_trace(steps: Steps) -> Verdicts:
    """Recording in the first steps is warm-up. Recording that goes on to the end is a fault."""
    recordings = graph_recordings(steps)
    in_step = steps.windows.marker_of(steps.view.host.start[recordings])
    affected = np.unique(in_step[in_step >= 0])
    if len(affected) >= 2 and affected[-1] >= max(len(steps.windows) * 3 // 4, 2):
        spent_ns = steps.view.covered(recordings[in_step >= 0]).total
        yield RULE.finding(
            f"CUDA graphs are recorded in {len(affected)} of {len(steps.windows)} steps. A trace does not say why.",
            amortized_us=spent_ns / 1e3 / len(steps.windows),
            per_step=len(recordings) / len(steps.windows),
        )
