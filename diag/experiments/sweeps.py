"""A grid of batch size, sequence length, dtype and backend. Each cell is a run folder of its own."""

import hashlib
import time
from collections.abc import Iterable, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import msgspec
from filelock import BaseFileLock, FileLock, Timeout
from msgspec.structs import replace

from diag import store
from diag.analysis.curves import Measured, add_dtype_speedups, curves_and_crossings, memory_growth
from diag.diagnose.across_runs import new_results
from diag.diagnose.folder import diagnose_folder
from diag.errors import DiagError
from diag.experiments.cluster import Cluster, cluster_for, run_on_cluster
from diag.export.spreadsheet import append_cells, check_appendable
from diag.gates import enforce
from diag.recording.options import Job, Options, make_options
from diag.recording.parent.jobs import jobs_for, new_scheduler
from diag.recording.parent.scheduler import Progress
from diag.report.publish import publish
from diag.results import SCHEMA_VERSION, Cell, Parts, Results, Run, Sweep
from diag.rules.catalogue import known_codes
from diag.store import PathLike
from diag.units import duration

PLAN = "sweep.json"
_IN_USE = "A sweep is running in {} now. Wait for it, or choose another --out."
_NOT_THE_PROBLEM = ("cpu-contention", "noisy-timing", "warmup-in-trace")
_INVALIDATING = ("output-mismatch", "not-compiled", "backend-no-effect", "compile-fallback", "recompile-limit")


class Plan(msgspec.Struct, kw_only=True):
    schema_version: int = SCHEMA_VERSION
    target: str
    target_digest: str
    backends: list[str]
    points: list[Options]
    appended: list[str] = []  # cells whose rows are in the CSV file
    finished: bool = False

    def same_work(self, other: "Plan") -> bool:
        return replace(self, appended=[], finished=False) == replace(other, appended=[], finished=False)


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
    points = list({_cell_name(point): point for point in points}.values())
    jobs = jobs_for(target, backends, points[0])
    if csv:
        check_appendable(Path(csv))
    digest = hashlib.sha256(Path(target).read_bytes()).hexdigest() if Path(target).is_file() else ""
    cluster = cluster_for(executor, partition, gpus, time_limit)
    folder, plan, lock = _open(
        Plan(target=target, target_digest=digest, backends=[job.backend for job in jobs], points=points), out
    )
    try:
        return enforce(_run(plan, folder, jobs, csv, cluster, progress), codes)
    finally:
        lock.release()


def _run(
    plan: Plan, folder: Path, jobs: list[Job], csv: PathLike | None, cluster: Cluster | None, progress: Progress | None
) -> Results:
    target, points = plan.target, plan.points
    results, measured, refusals = new_results("sweep", target, []), [], []
    failures: dict[str, str] = {}
    if cluster:
        waiting = {_cell_name(p): p for p in points if not _finished_cell(folder / "cells" / _cell_name(p))}
        failures = run_on_cluster(cluster, target, plan.backends, waiting, folder, progress)
        results.notes += ["Run the same command again to retry the cells whose jobs failed."] if failures else []
    pace = _Pace(progress, len(points))
    for point in points:
        name = _cell_name(point)
        try:
            if name in failures:
                raise DiagError(failures[name])
            outcome = _finished_cell(folder / "cells" / name) or pace.run(name, plan, point, folder / "cells" / name)
        except DiagError as error:
            refusals.append(error)
            outcome = new_results(
                "profile", target, [Run(name=job.name, status="failed", error=str(error)) for job in jobs]
            )
        except KeyboardInterrupt:
            outcome = replace(results, interrupted=True)
        pace.done += 1
        if outcome.interrupted:
            results.interrupted = True
            results.notes.append("Run the same command again to resume.")
            break
        cells = [(_cell(point, outcome, run, f"cells/{name}"), run) for run in outcome.runs]
        measured += cells
        if csv and name not in plan.appended and len(refusals) < pace.done and name not in failures:
            _append(Path(csv), results, cells, plan, name)
            store.save(folder / PLAN, plan)
        _merge(results, outcome, name)
    if len(refusals) == len(points) and not failures:
        (folder / PLAN).unlink()
        raise refusals[0]
    for point in points if csv and not results.interrupted else ():  # cells that failed before any had worked
        if (name := _cell_name(point)) not in (*plan.appended, *failures):
            _append(
                Path(str(csv)), results, [pair for pair in measured if pair[0].folder == f"cells/{name}"], plan, name
            )
    curves, crossings = curves_and_crossings(measured)
    results.sweep = Sweep(cells=[cell for cell, _ in measured], curves=curves, crossings=crossings)
    results.sweep.memory = memory_growth(measured)
    add_dtype_speedups(results.sweep.cells)
    if len(devices := sorted({run.device for run in results.runs if run.device})) > 1:
        results.warnings.append(f"The cells ran on different hardware, so rows do not compare: {', '.join(devices)}.")
    publish(results, folder)
    store.save(folder / PLAN, replace(plan, finished=not (results.interrupted or failures or results.unsaved)))
    return results


def _values(axis: Any) -> list[Any]:
    many = isinstance(axis, Iterable) and not isinstance(axis, str)
    return (list(dict.fromkeys(axis)) if many else [axis]) or [None]


def _append(file: Path, results: Results, cells: list[Measured], plan: Plan, name: str) -> None:
    try:
        append_cells(file, results, cells)
        plan.appended.append(name)
    except DiagError as error:  # as when a spreadsheet has the file open: the measurements must not be lost
        results.unsaved[:] = [f"Rows were not appended. {error} The same command appends them."]


def _open(wanted: Plan, out: PathLike | None) -> tuple[Path, Plan, BaseFileLock]:
    """The folder comes locked, so that an identical sweep cannot take it over while this one lives."""
    candidates = [Path(out, PLAN)] if out else sorted(store.DEFAULT_ROOT.glob(f"*/{PLAN}"), reverse=True)
    for file in filter(Path.exists, candidates):
        try:
            saved = store.load(file, Plan)
        except DiagError:
            if out:
                raise
            continue
        if saved.same_work(wanted) and not saved.finished:
            if lock := _locked(file.parent):
                return file.parent, saved, lock
            if out:
                raise DiagError(_IN_USE.format(out))
        if out:
            state = "a finished sweep" if saved.same_work(wanted) else "a sweep of another target or with other options"
            raise DiagError(f"{out} holds {state}, and a run is never overwritten. Choose another --out.")
    folder = store.new_folder(out, f"sweep-{Path(wanted.target).stem}")
    if not (lock := _locked(folder)):
        raise DiagError(_IN_USE.format(folder))
    store.save(folder / PLAN, wanted)
    return folder, wanted, lock


def _locked(folder: Path) -> BaseFileLock | None:
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        return None
    return lock


def _finished_cell(folder: Path) -> Results | None:
    if (folder / store.RESULTS).exists() and not (saved := store.load_results(folder)).interrupted:
        return saved
    if folder.exists():
        folder.rename(folder.with_name(f"{folder.name}.interrupted-{time.time_ns()}"))
    return None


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
        outcome = publish(diagnose_folder(folder), folder)
        self._took_s.append(time.monotonic() - began)
        return outcome


def _cell_name(point: Options) -> str:
    parts = (point.batch_size and f"b{point.batch_size}", point.seq_len and f"s{point.seq_len}", point.dtype)
    return "-".join(str(part) for part in parts if part) or "default"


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
        trace = run.trace and f"cells/{cell}/{run.trace}"
        results.runs.append(replace(run, name=f"{run.name} {cell}", trace=trace, picture=None))
    for comparison in outcome.comparisons:
        results.comparisons.append(
            replace(comparison, baseline=f"{comparison.baseline} {cell}", candidate=f"{comparison.candidate} {cell}")
        )
    results.notes += [note for note in outcome.notes if note not in results.notes]
