"""Runs a sweep's cells as Slurm jobs. Each cell keeps its backends together, on one device."""

import importlib.util
import os
import shutil
import socket
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from diag import store
from diag.diagnose.folder import diagnose_folder
from diag.errors import DiagError
from diag.experiments.sweep_folder import CELLS, set_aside
from diag.privacy import redact
from diag.recording.options import Options
from diag.recording.parent.jobs import jobs_for, new_scheduler
from diag.recording.parent.scheduler import Progress
from diag.report.publish import publish

DEFAULT_MINUTES, CORES = 60, 2
_POLL_S = 2.0


@dataclass(frozen=True)
class Cluster:
    partition: str | None
    gpus: int | None
    minutes: int


def cluster_for(executor: str, partition: str | None, gpus: int | None, minutes: int | None) -> Cluster | None:
    if executor == "local":
        return None
    if executor != "slurm":
        raise DiagError(f"The executor must be 'local' or 'slurm', not '{executor}'.")
    if not importlib.util.find_spec("submitit"):
        raise DiagError("--executor slurm needs submitit: pip install submitit")
    if not shutil.which("sbatch"):
        raise DiagError("--executor slurm needs Slurm's sbatch, which is not on PATH.")
    return Cluster(partition, gpus, minutes or DEFAULT_MINUTES)


def run_on_cluster(
    cluster: Cluster,
    target: str,
    backends: list[str],
    cells: dict[str, Options],
    folder: Path,
    progress: Progress | None,
) -> dict[str, str]:
    """Why each cell that has no results failed. However this ends, no job is left behind."""
    import submitit

    executor = submitit.SlurmExecutor(folder / "slurm")
    wanted = {"partition": cluster.partition, "gpus_per_node": cluster.gpus, "time": cluster.minutes}
    executor.update_parameters(job_name="diag", cpus_per_task=CORES, **{k: v for k, v in wanted.items() if v})
    jobs: dict[str, Any] = {}
    try:
        for name, point in cells.items():
            jobs[name] = executor.submit(_run_cell, target, backends, point, (folder / CELLS / name).resolve())
        while queued := _queued([job.job_id for job in jobs.values()]):
            if progress:
                progress(f"Slurm: {queued} of {len(jobs)} jobs are queued or running", 1 - queued / len(jobs))
            time.sleep(_POLL_S)
    except submitit.core.utils.FailedJobError as error:
        raise DiagError(f"Slurm refused the job: {str(error).strip().splitlines()[-1]}") from None
    finally:
        if jobs:
            command = ["scancel", "--quiet", *(job.job_id for job in jobs.values())]
            subprocess.run(command, capture_output=True, env=_without_filters())
        for log in (*executor.folder.glob("*.out"), *executor.folder.glob("*.err")):
            store.write_atomically(log, redact(log.read_text(errors="replace")))
    done = {name for name in jobs if (folder / CELLS / name / store.RESULTS).exists()}
    return {name: _why_failed(job) for name, job in jobs.items() if name not in done}


def _queued(ids: list[str]) -> int:
    """squeue, unlike the sacct that submitit asks, needs no accounting. A busy controller's silence is no answer."""
    command = ["squeue", "--noheader", "--me", "--all", "--format=%i"]  # --all takes in hidden partitions
    answer = subprocess.run(command, capture_output=True, text=True, env=_without_filters())
    return len(ids) if answer.returncode else len(set(answer.stdout.split()) & set(ids))


def _without_filters() -> dict[str, str]:
    """Variables such as SQUEUE_PARTITION would hide our own jobs from us."""
    return {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}


def _why_failed(job: Any) -> str:
    last_words = redact((job.stderr() or "").strip().rpartition("\n")[2])
    return f"Slurm job {job.job_id} ended without results. {last_words} Its log is {job.paths.stderr}."


def _run_cell(target: str, backends: list[str], point: Options, folder: Path) -> None:
    set_aside(folder)  # Slurm may have requeued the job
    with new_scheduler("profile", target, jobs_for(target, backends, point), folder, None) as scheduler:
        scheduler.profile()
    results = diagnose_folder(folder)
    for run in results.runs:
        run.environment["host"] = socket.gethostname()
    if not results.interrupted:
        publish(results, folder)
