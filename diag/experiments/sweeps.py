"""A grid of batch size, sequence length, dtype and backend. Each cell is a run folder of its own."""

import time
from collections.abc import Iterable, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from diag.analysis.comparison.curves import Measured, add_dtype_speedups, curves_and_crossings, memory_growth
from diag.diagnose.across_runs import new_results
from diag.diagnose.folder import diagnose_folder, diagnose_unsaved
from diag.errors import DiagError
from diag.experiments.cluster import Cluster, cluster_for, run_on_cluster
from diag.experiments.sweep_folder import CELLS, PLAN, Plan, SweepFolder, cell_name, open_sweep
from diag.export.spreadsheet import append_cells, check_appendable
from diag.gates import enforce
from diag.recording.options import Job, Options, make_options
from diag.recording.parent.jobs import jobs_for, new_scheduler
from diag.recording.parent.scheduler import Progress
from diag.report.publish import publish
from diag.results import Cell, Parts, Results, Run, Sweep
from diag.rules.catalogue import known_codes
from diag.store import PathLike
from diag.units import duration

_CODE_CHANGED = (
    "{} changed while the sweep ran, so diag stopped: results from different code are not comparable. Run the sweep "
    "again."
)
_NOT_THE_PROBLEM = ("cpu-contention", "noisy-timing", "warmup-in-trace")
_INVALIDATING = ("output-mismatch", "not-compiled", "backend-no-effect", "compile-fallback", "recompile-limit")


def sweep(
    target: PathLike,
    backends: str | Sequence[str] = ("eager",),
    *,
    batch_size: int | Sequence[int] = (),
    seq_len: int | Sequence[int] = (),
    dtype: str | Sequence[str] = (),
    csv: PathLike | None = None,
    out: PathLike | None = None,
    executor: str = "local",
    partition: str | None = None,
    gpus: int | None = None,
    time_limit: int | None = None,
    fail_on: str | Sequence[str] = (),
    progress: Progress | None = None,
    **options: Any,
) -> Results:
    """Profile every combination. The same call resumes a sweep that was interrupted."""
    codes = known_codes(fail_on)
    target = str(target)
    axes = [_values(axis) for axis in (dtype, seq_len, batch_size)]
    points = [
        make_options(**options, dtype=kind, seq_len=length, batch_size=size) for kind, length, size in product(*axes)
    ]
    points = list({cell_name(point): point for point in points}.values())
    jobs = jobs_for(target, backends, points[0])
    if csv:
        check_appendable(Path(csv))
    cluster = cluster_for(executor, partition, gpus, time_limit)
    folder = open_sweep(target, [job.backend for job in jobs], points, out)
    try:
        return enforce(_run(folder, jobs, Path(csv) if csv else None, cluster, progress), codes)
    finally:
        folder.lock.release()


def _run(
    folder: SweepFolder, jobs: list[Job], csv: Path | None, cluster: Cluster | None, progress: Progress | None
) -> Results:
    plan, points = folder.plan, {cell_name(point): point for point in folder.plan.points}
    results, measured, refusals = new_results("sweep", plan.target, []), [], []
    results.created, results.notes = plan.created, list(folder.notes)
    earlier = {name: saved for name in points if (saved := folder.finished_cell(name))}
    failures: dict[str, str] = {}
    if cluster:
        waiting = {name: point for name, point in points.items() if name not in earlier}
        failures = run_on_cluster(cluster, plan.target, plan.backends, waiting, folder.path, progress)
        results.notes += (
            ["Run the same command again to retry the configurations whose jobs failed."] if failures else []
        )
    pace, refused_rows, changed = _Pace(progress, len(points)), [], None
    for name, point in points.items():
        is_refused = False
        try:
            if name in failures:
                raise DiagError(failures[name])
            outcome = earlier.get(name) or folder.finished_cell(name) or pace.run(name, plan, point, folder.cell(name))
        except DiagError as error:
            refusals.append(error)
            failed = [Run(name=job.name, status="failed", error=str(error)) for job in jobs]
            outcome, is_refused = new_results("profile", plan.target, failed), True
        except KeyboardInterrupt:
            outcome = replace(results, interrupted=True)
        pace.done += 1
        if outcome.interrupted:
            results.interrupted = True
            results.notes.append("Run the same command again to resume.")
            break
        if changed := folder.code_that_differs(name):
            results.warnings.append(_CODE_CHANGED.format(changed))
            break
        cells = [(_cell(point, outcome, run, f"{CELLS}/{name}"), run) for run in outcome.runs]
        measured += cells
        results.unsaved += outcome.unsaved[: not results.unsaved]
        if is_refused:
            refused_rows += [cells] if name not in failures else []
        elif not outcome.unsaved or all(run.status == "ok" for run in outcome.runs):  # or else the disk failed it
            _append(csv, results, cells, only_missing=name in earlier)
        _merge(results, outcome, name)
    if len(refusals) == len(points) and not failures:
        (folder.path / PLAN).unlink()
        raise refusals[0]
    for cells in refused_rows if not (results.interrupted or changed) else ():  # they are tried again on resuming
        _append(csv, results, cells, only_missing=True)
    _summarise(results, measured)
    publish(results, folder.path)
    try:
        folder.save(finished=not (results.interrupted or failures or results.unsaved))
    except DiagError as error:
        results.unsaved.append(str(error))
    if changed:
        raise DiagError(f"{_CODE_CHANGED.format(changed)} The results so far are in {folder.path}.")
    return results


def _summarise(results: Results, measured: list[Measured]) -> None:
    curves, crossings = curves_and_crossings(measured)
    results.sweep = Sweep(cells=[cell for cell, _ in measured], curves=curves, crossings=crossings)
    results.sweep.memory = memory_growth(measured)
    add_dtype_speedups(results.sweep.cells)
    if len(devices := sorted({run.device for run in results.runs if run.device})) > 1:
        results.warnings.append(
            f"The configurations ran on different hardware, so the rows are not comparable: {', '.join(devices)}."
        )


def _values(axis: Any) -> list[Any]:
    many = isinstance(axis, Iterable) and not isinstance(axis, str)
    return (list(dict.fromkeys(axis)) if many else [axis]) or [None]


def _append(file: Path | None, results: Results, cells: list[Measured], only_missing: bool) -> None:
    try:
        if file:
            append_cells(file, results, cells, only_missing)
    except DiagError as error:  # as when a spreadsheet has the file open: the measurements must not be lost
        results.unsaved[:] = [
            f"No rows were appended to the CSV file. {error} Then run the same command again to append them."
        ]


class _Pace:
    def __init__(self, progress: Progress | None, total: int) -> None:
        self.progress, self.total, self.done = progress, total, 0
        self._took_s: list[float] = []

    def run(self, name: str, plan: Plan, point: Options, folder: Path) -> Results:
        left_s = sum(self._took_s) / len(self._took_s) * (self.total - self.done) if self._took_s else None
        left = f", about {duration(left_s * 1e6)} left" if left_s else ""

        def report(label: str, _: float | None) -> None:
            if self.progress:
                self.progress(f"{name} ({self.done + 1} of {self.total}{left}): {label}", self.done / self.total)

        began = time.monotonic()
        jobs = jobs_for(plan.target, plan.backends, point)
        with new_scheduler("profile", plan.target, jobs, folder, report) as scheduler:
            scheduler.profile()
        if scheduler.unsaved:
            outcome = diagnose_unsaved(scheduler.manifest, [w.evidence for w in scheduler.workers], scheduler.unsaved)
        else:
            outcome = publish(diagnose_folder(folder), folder)
        self._took_s.append(time.monotonic() - began)
        return outcome


def _cell(point: Options, outcome: Results, run: Run, folder: str) -> Cell:
    baseline = outcome.runs[0]
    comparison = next((c for c in outcome.comparisons if (c.baseline, c.candidate) == (baseline.name, run.name)), None)
    codes = [finding.code for finding in run.findings if finding.code not in _NOT_THE_PROBLEM]
    codes.sort(key=lambda code: code not in _INVALIDATING)  # these have no cost, but they void the row
    is_timed_baseline = run is baseline and run.timing is not None and not run.simulated
    return Cell(
        batch_size=point.batch_size,
        seq_len=point.seq_len,
        dtype=point.dtype,
        backend=run.name,
        status=run.status,
        error=run.error,
        step_us=run.time_us(),
        samples_per_s=run.metrics.get("samples_per_s"),
        peak_memory_bytes=run.peak_memory_bytes,
        speedup=(baseline.time_us() or 0) / (run.time_us() or 1)
        if is_timed_baseline or (comparison and comparison.speedup)
        else None,
        verdict=comparison.verdict if comparison and comparison.conclusive else None,
        parts=Parts(**{field: getattr(run.step, field) for field in Parts.__struct_fields__}) if run.step else None,
        bound=run.bound,
        problem=codes[0] if codes else None,
        metrics=run.metrics,
        folder=folder,
        host=run.environment.get("host"),
        simulated=run.simulated,
        counts=run.counts,
        fits=run.fits,
    )


def _merge(results: Results, outcome: Results, cell: str) -> None:
    for run in outcome.runs:
        trace = run.trace and f"{CELLS}/{cell}/{run.trace}"
        results.runs.append(replace(run, name=f"{run.name} {cell}", trace=trace, timeline=None))
    for comparison in outcome.comparisons:
        results.comparisons.append(
            replace(comparison, baseline=f"{comparison.baseline} {cell}", candidate=f"{comparison.candidate} {cell}")
        )
    results.notes += [note for note in outcome.notes if note not in results.notes]
