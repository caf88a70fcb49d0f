"""A grid of batch size, sequence length, dtype and backend. Each cell is a run folder of its own."""

import hashlib
import time
from collections.abc import Iterable, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from diag import store
from diag.analysis.curves import Measured, add_dtype_speedups, curves_and_crossings, memory_growth
from diag.diagnose.across_runs import new_results
from diag.diagnose.folder import diagnose_folder
from diag.errors import DiagError
from diag.export.spreadsheet import append_cells, check_appendable
from diag.recording.options import Options, make_options
from diag.recording.parent.jobs import jobs_for, new_scheduler
from diag.recording.parent.scheduler import Progress
from diag.report.publish import publish
from diag.results import SCHEMA_VERSION, Cell, Parts, Results, Run, Sweep
from diag.store import PathLike
from diag.units import duration

PLAN = "sweep.json"
_NOT_THE_PROBLEM = ("noisy-timing", "warmup-in-trace")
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
    progress: Progress | None = None,
    **options: Any,
) -> Results:
    """Profile every combination. The same call resumes a sweep that was interrupted."""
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
    folder, plan = _open(
        Plan(target=target, target_digest=digest, backends=[job.backend for job in jobs], points=points), out
    )

    results, measured, refusals = new_results("sweep", target, []), [], []
    pace = _Pace(progress, len(points))
    for point in points:
        name = _cell_name(point)
        try:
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
        if csv and name not in plan.appended and len(refusals) < pace.done:
            _append(Path(csv), results, cells, plan, name)
            store.save(folder / PLAN, plan)
        _merge(results, outcome, name)
    if len(refusals) == len(points):
        (folder / PLAN).unlink()
        raise refusals[0]
    for point in points if csv and not results.interrupted else ():  # cells that failed before any had worked
        if (name := _cell_name(point)) not in plan.appended:
            _append(
                Path(str(csv)), results, [pair for pair in measured if pair[0].folder == f"cells/{name}"], plan, name
            )
    curves, crossings = curves_and_crossings(measured)
    results.sweep = Sweep(cells=[cell for cell, _ in measured], curves=curves, crossings=crossings)
    results.sweep.memory = memory_growth(measured)
    add_dtype_speedups(results.sweep.cells)
    publish(results, folder)
    store.save(folder / PLAN, replace(plan, finished=not results.interrupted))
    return results


def _values(axis: Any) -> list[Any]:
    many = isinstance(axis, Iterable) and not isinstance(axis, str)
    return (list(dict.fromkeys(axis)) if many else [axis]) or [None]


def _append(file: Path, results: Results, cells: list[Measured], plan: Plan, name: str) -> None:
    try:
        append_cells(file, results, cells)
        plan.appended.append(name)
    except DiagError as error:  # as when a spreadsheet has the file open: the measurements must not be lost
        results.notes.append(f"The rows of {name} were not appended. {error}")


def _open(wanted: Plan, out: PathLike | None) -> tuple[Path, Plan]:
    candidates = [Path(out, PLAN)] if out else sorted(store.DEFAULT_ROOT.glob(f"*/{PLAN}"), reverse=True)
    for file in filter(Path.exists, candidates):
        try:
            saved = store.load(file, Plan)
        except DiagError:
            if out:
                raise
            continue
        if saved.same_work(wanted) and not saved.finished:
            return file.parent, saved
        if out:
            state = "a finished sweep" if saved.same_work(wanted) else "a sweep of another target or with other options"
            raise DiagError(f"{out} holds {state}, and a run is never overwritten. Choose another --out.")
    folder = store.new_folder(out, f"sweep-{Path(wanted.target).stem}")
    store.save(folder / PLAN, wanted)
    return folder, wanted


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
        speedup=comparison.speedup if comparison else 1.0 if is_timed_baseline else None,
        verdict=comparison.verdict if comparison and comparison.conclusive else None,
        parts=Parts(**{field: getattr(run.step, field) for field in Parts.__struct_fields__}) if run.step else None,
        bound=run.bound,
        problem=codes[0] if codes else None,
        metrics=run.metrics,
        folder=folder,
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
