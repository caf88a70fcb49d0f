"""What the CUDA-graph rules share: sorting torch's reasons for a miss, and knowing when nobody watched."""

import re

from diag.analysis.cuda_graphs import graph_recordings
from diag.evidence import Probe, Signal, SignalKind
from diag.rules.rule import Blind, Rule, Verdicts
from diag.rules.run_data import ON_A_CPU, RunData

_MISSES = (
    *(SignalKind.PENDING_BACKWARD, SignalKind.MUTATED_INPUT, SignalKind.CPU_TENSOR, SignalKind.INCOMPATIBLE_OP),
    *(SignalKind.MANY_SHAPES, SignalKind.RERECORD, SignalKind.OUTPUT_OVERWRITTEN),
    *(SignalKind.GRAPH_SKIP, SignalKind.GRAPH_PARTITION),
)
# torch's own reasons for skipping or partitioning a graph.
_REASONS = (
    (r"mutated inputs|input storage mutation", SignalKind.MUTATED_INPUT),
    (r"cpu device|non gpu ops|cpu ops|DeviceCopy|device copy", SignalKind.CPU_TENSOR),
    (
        r"incompatible op|boolean indexing|unsafe|unbacked|sparsity|while_loop|control flow|Conditional|Switch",
        SignalKind.INCOMPATIBLE_OP,
    ),
    (r"re-recording limit", SignalKind.RERECORD),
)
_NO_REPLAY = (SignalKind.PENDING_BACKWARD, SignalKind.MUTATED_INPUT, SignalKind.GRAPH_SKIP)


def miss_signals(data: RunData) -> list[Signal]:
    return data.signals(*_MISSES)


def _kind(signal: Signal) -> SignalKind:
    if signal.kind in (SignalKind.GRAPH_SKIP, SignalKind.GRAPH_PARTITION):
        return next((kind for pattern, kind in _REASONS if re.search(pattern, signal.text, re.I)), signal.kind)
    return signal.kind


def observed_or_predicted(rule: Rule, data: RunData, kind: SignalKind, message: str) -> Verdicts:
    for signal in miss_signals(data):
        if _kind(signal) == kind:
            yield rule.finding(
                f"{message} ({signal.text})." if signal.text else f"{message}.",
                signal.at,
                cost_us=None if signal.predicted else _cost_us(data, kind),
                per_step=signal.per_step,
                predicted=signal.predicted,
            )


def _cost_us(data: RunData, kind: SignalKind) -> float | None:
    if not data.traced:
        return None
    view = data.steps.view
    if kind == SignalKind.RERECORD:
        return data.exposed_us(view.covered(graph_recordings(data.steps))) or None
    is_only_cause = kind in _NO_REPLAY and len(miss_signals(data)) == 1
    if is_only_cause and view.is_cuda and not view.ops.in_graph.any() and not data.simulated:
        return data.step.avoidable_idle_us()
    return None


def require_graph_evidence(data: RunData, predictable: bool = True) -> None:
    """A live run that asks for no graph has no misses. One that does needs a GPU, or a prediction."""
    evidence = data.evidence
    data.require_probes()
    if not (evidence.asked_for_graphs or evidence.predicts_graphs or evidence.graph_calls):
        return
    data.require_probes(Probe.GRAPH_HAZARDS if evidence.predicts_graphs else Probe.GRAPH_MISSES)
    if evidence.predicts_graphs and not predictable and evidence.on_gpu:
        raise Blind("they show only where graphs really run, as in `diag profile`")
    if not (evidence.on_gpu or (evidence.predicts_graphs and predictable)):
        raise Blind(ON_A_CPU)
