"""What a step would take with one thing changed. docs/predictions.md gives the method and the defaults' sources."""

from dataclasses import dataclass, field, replace

import numpy as np

from diag.analysis.cuda_graphs import is_graphed
from diag.analysis.dependencies import build_program
from diag.analysis.intervals import Intervals
from diag.analysis.replay import STALL_NS, Program
from diag.analysis.start_up import START_UP_SHARE, is_mostly_start_up
from diag.analysis.steps import Steps, busy_us
from diag.results import SAME_WITHIN, Prediction, Step
from diag.trace.names import PAGEABLE_COPY, Role
from diag.trace.timeline import Ints

MAX_UNKNOWN_SHARE = 0.2
MAX_UNLAUNCHED_SHARE = 0.05
MAX_REPLAY_ERROR = 0.1  # a model that cannot give back the trace says nothing about a changed one
GAIN_UNCERTAINTY = 0.35  # of the gain: host work does not vanish in exact proportion
LONG_PYTHON_NS = 1_000_000  # no glue between operators lasts this long, so capture would not remove it


@dataclass(frozen=True)
class GraphCosts:
    node_gap_ns: int
    start_gap_ns: int  # on the device before a graph, with the copy of its inputs
    launch_ns: int  # on the host


# For traces with no graph of their own. The ends are from graph replays on an RTX 5080; see the docs.
GRAPH_COSTS_LOW = GraphCosts(60, 1_000, 10_000)
GRAPH_COSTS = GraphCosts(280, 5_000, 30_000)
GRAPH_COSTS_HIGH = GraphCosts(500, 10_000, 60_000)


@dataclass
class Remedy:
    """Host work or syncs that a fix would remove."""

    change: str
    advice: str
    assumes: str = ""
    host_work: Intervals = field(default_factory=Intervals.of)
    syncs: Ints | None = None
    saves_us: tuple[float, float] | None = None  # for a change to the device's own work: at least, and at most
    may_stay: bool = False  # overlapped work can still limit the step from another process
    frees_host: bool = False  # the host was held up by that same work
    may_fuse: bool = False  # kernels can merge, which lowers the floor itself
    file: str | None = None
    line: int | None = None


@dataclass
class Forecast:
    predictions: list[Prediction] = field(default_factory=list)
    floor_us: float | None = None
    replayed_us: float | None = None
    note: str | None = None


def forecast(steps: Steps, step: Step, now_us: float, remedies: list[Remedy]) -> Forecast:
    view = steps.view
    program = build_program(steps) if view.is_asynchronous else None
    replayed_us = program.step_us() if program else None
    if reason := _why_not(steps, step, replayed_us):
        return Forecast(replayed_us=replayed_us, note=f"No prediction: {reason}.")
    scale = now_us / step.wall_us
    floor_us = min(
        busy_us(step) - _pageable_us(steps) if view.is_asynchronous else (step.wall_us - step.host_us) * scale, now_us
    )
    unchanged_us = replayed_us or step.wall_us
    noise_us = abs(step.residual_us) / 2 + SAME_WITHIN * now_us

    predictions = []
    for remedy in remedies:
        if remedy.saves_us:
            predictions.append(_with_less_device_work(remedy, step, now_us, view.is_asynchronous))
            continue
        if program:
            changed = program.without(remedy.host_work)
            changed = changed if remedy.syncs is None else changed.without_syncs(remedy.syncs)
            gain_us = unchanged_us - changed.step_us()
        else:
            gain_us = steps.host_us(remedy.host_work)
        then_us = min(max(now_us - gain_us * now_us / unchanged_us, floor_us), now_us)
        spread_us = GAIN_UNCERTAINTY * min(now_us - then_us, then_us) + noise_us * then_us / now_us
        stays_us = steps.host_us(remedy.host_work) * (1 + SAME_WITHIN) if remedy.may_stay else 0
        high_us = max(then_us + spread_us, stays_us)
        low_us = max(then_us - spread_us, 0 if remedy.may_fuse else floor_us)
        predictions.append(_prediction(remedy, now_us, then_us, low_us, high_us))
    if program and view.is_cuda and not is_graphed(steps):
        predictions.append(_with_graphs(steps, program, now_us, floor_us))
    return Forecast(sorted(predictions, key=lambda prediction: -prediction.gain_us), floor_us, replayed_us)


def _with_less_device_work(remedy: Remedy, step: Step, now_us: float, is_asynchronous: bool) -> Prediction:
    """Shorter kernels gain nothing once the host cannot keep up with them."""
    assert remedy.saves_us
    thread = step.host_thread
    host_us = sum(thread.classes().values()) - thread.waiting_us if is_asynchronous and not remedy.frees_host else 0
    high_us, low_us = (float(min(max(now_us - saved_us, host_us), now_us)) for saved_us in remedy.saves_us)
    return _prediction(remedy, now_us, (low_us + high_us) / 2, low_us, high_us)


def _pageable_us(steps: Steps) -> float:
    """Such a copy runs at the host's pace, so its time is not the work's own."""
    ops = steps.view.ops.take(steps.view.timeline.names_where(PAGEABLE_COPY)[steps.view.ops.name])
    return steps.device_us(Intervals.of(ops.start, ops.end) & steps.attribution.parts["memory"])


def _why_not(steps: Steps, step: Step, replayed_us: float | None) -> str | None:
    ops = steps.view.ops
    if step.wall_us <= 0:
        return "the step takes no time"
    if is_mostly_start_up(steps):
        return "the window is mostly start-up, which a step does not repeat"
    if step.host.compile_us > START_UP_SHARE * step.wall_us:
        return "the step is mostly compilation"
    if step.unknown_us > MAX_UNKNOWN_SHARE * step.wall_us:
        return f"the trace does not explain {step.unknown_us / step.wall_us:.0%} of the step"
    if not steps.view.is_asynchronous:
        return None
    ours = steps.op_step >= 0
    if ours.any() and (unlaunched := (ops.launch[ours] < 0).mean()) > MAX_UNLAUNCHED_SHARE:
        return f"{unlaunched:.0%} of the step's device operations have no launch record"
    if replayed_us is None:
        return "the step launches nothing, or too much to replay (choose shorter steps with --step)"
    if abs(replayed_us - steps.wall_us) > MAX_REPLAY_ERROR * steps.wall_us:
        return f"replaying the step's dependencies misses its time by {replayed_us / steps.wall_us - 1:+.0%}"
    return None


def _prediction(remedy: Remedy, now_us: float, then_us: float, low_us: float, high_us: float) -> Prediction:
    worthwhile = now_us - then_us >= SAME_WITHIN * now_us
    return Prediction(
        change=remedy.change,
        step_us=then_us,
        range_us=(min(low_us, then_us), max(high_us, then_us)),
        gain_us=now_us - then_us,
        advice=remedy.advice if worthwhile else f"No gain: {remedy.advice[0].lower()}{remedy.advice[1:]}",
        assumes=remedy.assumes,
        file=remedy.file,
        line=remedy.line,
    )


def _with_graphs(steps: Steps, program: Program, now_us: float, floor_us: float) -> Prediction:
    view, classes = steps.view, steps.attribution.host_thread
    python = classes.get("python", classes.get("unclassified", Intervals.of()))
    long = python.ends - python.starts > LONG_PYTHON_NS
    stays = classes["dataloader"] | classes["guards"] | Intervals(python.starts[long], python.ends[long])

    # A new graph begins with each step and compiled region, and after each sync.
    regions = view.host.start[view.events(Role.REGION)]
    ends_a_graph = np.append(True, (program.event < 0) | (program.awaits > 0))[:-1]
    graph = np.cumsum(ends_a_graph) + np.searchsorted(regions, program.work_to, side="right")
    launching = np.flatnonzero(program.launched)
    opens = np.zeros(len(graph), dtype=bool)
    opens[launching[np.unique(graph[launching], return_index=True)[1]]] = True
    first_node = np.zeros(len(program.length), dtype=bool)
    first_node[(np.cumsum(program.launched) - program.launched)[opens]] = True

    own_gaps = program.gap[program.in_graph & (program.gap < STALL_NS)]
    measured = len(own_gaps) >= 20

    def time_with(costs: GraphCosts) -> float:
        node_gap = int(np.median(own_gaps)) if measured and costs is GRAPH_COSTS else costs.node_gap_ns
        stalled = program.in_graph | (program.gap > STALL_NS)
        graphed = replace(
            program,
            work=stays.within(program.work_from, program.work_to) + opens * costs.launch_ns,
            latency=np.zeros_like(program.latency),
            gap=np.where(stalled, program.gap, node_gap + first_node * costs.start_gap_ns),
        )
        return max(graphed.step_us(), floor_us)

    low_us, then_us, high_us = (time_with(costs) for costs in (GRAPH_COSTS_LOW, GRAPH_COSTS, GRAPH_COSTS_HIGH))
    then_us = min(then_us, now_us)
    gaps = "as in this trace's own graphs" if measured else f"of {GRAPH_COSTS.node_gap_ns / 1e3} µs (a default)"
    remedy = Remedy(
        "cuda-graphs",
        "Capture the rest of the step as well" if program.in_graph.any() else "Replay the step as CUDA graphs",
        f"All of the step can be captured, with gaps between kernels {gaps}. Syncs and data loading stay.",
    )
    # Kernels themselves run a little differently back to back.
    return _prediction(remedy, now_us, then_us, max(low_us, floor_us), max(high_us, then_us * (1 + SAME_WITHIN)))
