"""One device's trace, with any live evidence, becomes one Run."""

import statistics

import numpy as np

from diag.analysis import rollups
from diag.analysis.correction import corrected
from diag.analysis.cuda_graphs import graph_coverage
from diag.analysis.predict import Remedy, forecast
from diag.analysis.stats import median_interval
from diag.analysis.step_timeline import step_timeline
from diag.analysis.steps import FAR_LONGER, Steps, bound_of
from diag.analysis.transfers import at_their_own_lines, counts, transfers
from diag.diagnose.across_runs import mark_as_alone
from diag.evidence import Evidence
from diag.gpus import is_simulated
from diag.results import CudaGraphs, GraphRegion, Run, Timing
from diag.rules.apply import apply_rules
from diag.rules.run_data import RunData
from diag.trace.names import Role
from diag.units import duration, plural


def diagnose_run(
    evidence: Evidence, steps: Steps | None, stacks: Steps | None = None, eager: Steps | None = None
) -> Run:
    run = _as_recorded(evidence)
    if steps:
        _measure(run, evidence, steps, stacks or steps)
    _count(run, evidence, steps, stacks)
    if eager:
        run.transfers = at_their_own_lines(run.transfers, transfers(eager, True, evidence.sources))
    diagnosis = apply_rules(RunData(evidence, steps, run.step, stacks, run.transfers, run.simulated))
    run.findings, run.blind_spots = diagnosis.findings, diagnosis.blind_spots
    mark_as_alone(run)
    if doubt := _traced_other_work(run, evidence):
        run.warnings.append(doubt)
        run.prediction_note = "No prediction: the traced steps are too unlike the timed ones."
    elif steps and not run.simulated:
        _predict(run, evidence, steps, diagnosis.remedies)
    if evidence.graph_calls:
        run.cuda_graphs = _with_calls(run.cuda_graphs or CudaGraphs(), evidence)
    if run.timing and not run.simulated:
        run.metrics |= {f"{unit}_per_s": n * 1e6 / run.timing.median_us for unit, n in evidence.work_per_step.items()}
    return run


def _as_recorded(evidence: Evidence) -> Run:
    blind_probes = [
        f"diag cannot see {probe.value} here ({why}), so silence about them proves nothing."
        for probe, why in evidence.blind_probes.items()
    ]
    return Run(
        name=evidence.name,
        status=evidence.status,
        error=evidence.error,
        device=evidence.device,
        on_gpu=evidence.on_gpu,
        accelerator=evidence.accelerator,
        simulated=is_simulated(evidence.device),
        backend=evidence.backend,
        fixes=list(evidence.fixes),
        options=dict(evidence.options),
        rank=evidence.rank,
        timing=_timing(evidence),
        guards=evidence.guards,
        outputs=evidence.outputs,
        peak_memory_bytes=evidence.peak_memory_bytes,
        fits=evidence.fits,
        metrics=dict(evidence.metrics),
        environment=dict(evidence.environment),
        repairs=list(evidence.repairs),
        warnings=[*evidence.warnings, *blind_probes],
        notes=list(evidence.notes),
    )


def _count(run: Run, evidence: Evidence, steps: Steps | None, stacks: Steps | None) -> None:
    counted, with_lines = steps or stacks, stacks or steps
    if not (counted and with_lines and counted.view.is_asynchronous and (counted.view.ops.launch >= 0).any()):
        return
    # A live run is one process, whatever its devices. A stranger's trace gets a run for each device.
    run.counts = counts(counted, whole_process=evidence.is_live)
    run.transfers = transfers(with_lines, evidence.is_live, evidence.sources)
    run.cuda_graphs = graph_coverage(counted)


def _predict(run: Run, evidence: Evidence, steps: Steps, remedies: list[Remedy]) -> None:
    assert run.step
    outlook = forecast(steps, run.step, run.time_us() or 0, remedies, evidence.event_cost_ns)
    run.predictions, run.prediction_note = outlook.predictions, outlook.note
    run.floor_us, run.replayed_us = outlook.floor_us, outlook.replayed_us


def _traced_other_work(run: Run, evidence: Evidence) -> str | None:
    """Only in a script: diag's own loop traces the very steps that it timed."""
    if not (evidence.whole_steps and run.step and run.timing):
        return None
    traced_us, timed_us = run.step.wall_us, run.timing.median_us
    if max(traced_us, timed_us) <= FAR_LONGER * min(traced_us, timed_us):
        return None
    return (
        f"A traced step took {duration(traced_us)} and a timed one {duration(timed_us)}, so they may have done "
        "different work, as with an evaluation pass. The split and the findings describe the traced steps only."
    )


def _timing(evidence: Evidence) -> Timing | None:
    if not evidence.rounds_us:
        return None
    return Timing(
        median_us=statistics.median(evidence.rounds_us),
        ci_us=median_interval(evidence.rounds_us),
        first_call_us=evidence.first_call_us,
        compile_cache=evidence.compile_cache,
        rounds_us=evidence.rounds_us,
        steps_per_round=evidence.steps_per_round,
        sync=evidence.sync,
    )


def _measure(run: Run, evidence: Evidence, steps: Steps, stacks: Steps) -> None:
    view, timeline = steps.view, steps.view.timeline
    median_us = run.timing.median_us if run.timing else None
    step = steps.typical_step()
    if median_us is not None or evidence.event_cost_ns:
        step = corrected(steps, step, evidence.event_cost_ns, evidence.launch_cost_ns, median_us)
    step.phases_us = rollups.phases(steps, step.wall_us / steps.wall_us if steps.wall_us else 1)
    run.simulated = run.simulated or view.is_simulated
    run.traced, run.step, run.bound = steps.traced(), step, None if run.simulated else bound_of(step)
    run.on_gpu = run.on_gpu or view.is_asynchronous
    if view.is_asynchronous or view.unseen_device:
        run.device, run.accelerator = run.device or view.device.name, run.accelerator or timeline.accelerator
    else:
        run.device = run.device or "CPU"
    run.rank = timeline.rank if run.rank is None else run.rank
    run.environment |= timeline.versions
    run.kernels, run.operators = rollups.by_kernel(steps), rollups.by_operator(steps)
    run.modules, run.lines = rollups.by_module(stacks), rollups.by_line(stacks)
    run.ranges, run.components_us = rollups.by_range(steps), rollups.components(steps)
    run.gaps = [] if run.simulated else rollups.longest_gaps(steps)
    run.picture = step_timeline(steps)
    if not view.is_asynchronous:
        step.kernels = sum(row.count for row in run.kernels)
    if timeline.unread:
        kinds = ", ".join(f"{category} ({n:,})" for category, n in list(timeline.unread.items())[:5])
        run.warnings.append(f"diag does not know these categories of events, and left them out: {kinds}.")
    run.notes += timeline.notes + _notes(steps, evidence)


def _notes(steps: Steps, evidence: Evidence) -> list[str]:
    view, timeline = steps.view, steps.view.timeline
    notes = [steps.windows.note] if steps.windows.note else []
    early = view.launch_start - view.ops.start
    if (early > 0).any():
        notes.append(
            f"Clock skew: {plural(int((early > 0).sum()), 'device operation')} began before the launch call, by up to "
            f"{duration(early.max() / 1e3)}. No launch time is counted for those."
        )
    if steps.drains_backlog.any() and not steps.drains_backlog.all():
        numbers = ", ".join(str(step + 1) for step in np.flatnonzero(steps.drains_backlog)[:5])
        notes.append(f"Step {numbers} finishes work that was launched earlier, so it is not counted as typical.")
    walls = steps.windows.end - steps.windows.start
    left_out = ~np.isin(steps.windows.start, steps.typical.start) & ~steps.is_warm_up & ~steps.drains_backlog
    if (long := walls[left_out & (walls > FAR_LONGER * steps.wall_us * 1e3)]).size:
        notes.append(
            f"The typical step leaves out {plural(long.size, 'far longer step')}, of up to "
            f"{duration(long.max() / 1e3)}. Work that comes only now and then, such as evaluation, is not diagnosed."
        )
    if len(view.events(Role.FRAME)):
        notes.append("The trace was recorded with stacks, which can nearly double host time.")
    if view.is_asynchronous and not timeline.has_operators:
        notes.append("The trace has no operator events, so its host time cannot be split into Python and dispatch.")
    if not view.is_asynchronous and not timeline.has_operators:
        notes.append("The trace holds no kernels and no operators, so it cannot show where a step's time goes.")
    elif not view.is_asynchronous and timeline.machine_has_gpu and not (evidence.is_live or view.unseen_device):
        notes.append("No GPU activity was recorded. If the model ran on a GPU, 'kernel' here is only launch cost.")
    return notes


def _with_calls(graphs: CudaGraphs, evidence: Evidence) -> CudaGraphs:
    graphs.regions = [
        GraphRegion(region=found.region, calls=found.calls, steady_calls=found.steady_calls, miss_reasons=found.reasons)
        for found in evidence.graph_calls
    ]
    steady = sum(sum(region.steady_calls.values()) for region in graphs.regions)
    if steady:
        graphs.hit_rate = sum(region.steady_calls.get("replay", 0) for region in graphs.regions) / steady
    return graphs
