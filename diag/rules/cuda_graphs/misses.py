"""What the CUDA-graph rules share: sorting torch's reasons for a miss, and knowing when nobody watched."""

import re

from diag.analysis.breakdown.cuda_graphs import graph_recordings
from diag.evidence import Probe, Signal, SignalKind
from diag.rules import needs
from diag.rules.rule import Blind, Need, Rule, Verdicts
from diag.rules.run_data import RunData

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
    if is_only_cause and view.is_cuda and not view.ops.in_graph.any() and not data.run.simulated:
        return data.step.avoidable_idle_us()
    return None


def graph_evidence(data: RunData) -> None:
    """A live run that asks for no graph has no misses. One that does needs a GPU, or a prediction."""
    graphs = data.evidence.graphs
    needs.live_run(data)
    if graphs.asked_for_graphs or graphs.predicts_graphs or graphs.graph_calls:
        needs.probe(Probe.GRAPH_HAZARDS if graphs.predicts_graphs else Probe.GRAPH_MISSES)(data)
        if not (data.evidence.on_gpu or graphs.predicts_graphs):
            raise Blind(needs.ON_A_CPU)


def graphs_really_run(data: RunData) -> None:
    """For a miss that cannot be predicted."""
    graph_evidence(data)
    if data.evidence.graphs.predicts_graphs:
        elsewhere = "they show only where graphs really run, as in `diag profile`"
        raise Blind(elsewhere if data.evidence.on_gpu else needs.ON_A_CPU)


def or_cuda_trace(of_live_run: Need) -> Need:
    def need(data: RunData) -> None:
        for each in (of_live_run,) if data.evidence.is_live else (needs.host_times, needs.cuda, needs.launch_calls):
            each(data)

    return need
