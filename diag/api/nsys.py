"""Capturing under Nsight Systems: a target's backends, or any program."""

import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from os import environ
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from diag import store
from diag.api.existing import step_choices
from diag.diagnose.across_runs import new_results
from diag.diagnose.folder import diagnose_folder
from diag.diagnose.trace_file import ReadOptions
from diag.diagnose.traces import diagnose_traces
from diag.errors import DiagError
from diag.nsys_tool import Nsys
from diag.privacy import keep_private, without_values
from diag.processes import describe_exit, python_module
from diag.recording.options import make_options
from diag.recording.parent.handle import WorkerHandle, keep_log, worker_environment
from diag.recording.parent.jobs import jobs_for, new_scheduler
from diag.recording.parent.nsys_export import export_for_sharing, private_folder
from diag.recording.parent.nsys_launch import EXPORT, REPORT, profile_command, run_under_nsys
from diag.recording.parent.scheduler import Progress
from diag.recording.protocol import JOB_FILE, REPLY_FILE, REPLY_MARK, Reply, Stage
from diag.report.publish import publish
from diag.results import Results, Run
from diag.store import PathLike
from diag.trace import names

_STAGES = (
    Stage.LOAD,
    Stage.FIRST_CALL,
    Stage.SETTLE,
    Stage.CHECK_OUTPUTS,
    Stage.WARM_UP,
    Stage.MARKED_STEPS,
    Stage.FINISH,
)
_OUR_RANGE = f"{names.CAPTURE}@{names.NVTX_DOMAIN}"
_STDERR = 2
_NO_KERNELS = "The capture holds no kernels: nothing ran on an NVIDIA GPU, or nsys could not trace it."
_WHERE_REPORT_IS = (
    "The report for the Nsight Systems GUI is {}. It is kept outside the run folder, because nsys records environment "
    "variables, arguments and output in it."
)


def _worker_program(exchange: Path) -> list[str]:
    return [*python_module("diag.recording.worker.main"), str(exchange), *(stage.name for stage in _STAGES)]


def dry_run(
    target: str | None,
    program: Sequence[str],
    backends: str,
    nsys: str | None,
    flags: Sequence[str],
    capture_range: str | None,
    **options: Any,
) -> list[str]:
    """The commands, quoted for a shell."""
    tool, folder = Nsys.find(nsys), store.cache_folder() / "nsys" / "RUN"
    if target is None:
        return [shlex.join([*profile_command(tool, folder, _in_any_domain(capture_range), flags), *program])]
    worker = _worker_program(Path(tempfile.gettempdir(), "JOB"))
    jobs = jobs_for(target, backends, make_options(**options))
    return [
        shlex.join([*profile_command(tool, folder / store.slug(job.name), _OUR_RANGE, flags), *worker]) for job in jobs
    ]


def capture_target(
    target: str,
    backends: str,
    *,
    out: PathLike | None = None,
    nsys: str | None = None,
    flags: Sequence[str] = (),
    progress: Progress | None = None,
    **options: Any,
) -> Results:
    tool = Nsys.find(nsys)
    jobs = jobs_for(target, backends, make_options(**options))
    keep_private(flags)
    profile_command(tool, Path(), None, flags)  # refuses a bad flag before anything is created
    with new_scheduler("nsys", target, jobs, out, progress) as scheduler, scheduler.running():
        scheduler.manifest.notes.append("Times come from the traced steps, so they include profiler overhead.")
        for worker in scheduler.workers:
            scheduler.progress(f"{worker.job.name}: running under nsys", None)
            _capture_worker(tool, worker, flags)
            if worker.failure == "bad-input" and worker is scheduler.workers[0]:
                raise DiagError(worker.evidence.error)
            worker.finished = True
    return publish(diagnose_folder(scheduler.folder), scheduler.folder)


def _capture_worker(tool: Nsys, worker: WorkerHandle, flags: Sequence[str]) -> None:
    job, evidence_folder = replace(worker.job, under_nsys=True), Path(worker.job.folder)
    evidence_folder.mkdir(parents=True)
    private = private_folder(job.name)
    with tempfile.TemporaryDirectory(prefix="diag-") as scratch, Path(scratch, store.LOG).open("w+b") as log:
        reply_file = Path(scratch, REPLY_FILE)
        Path(scratch, JOB_FILE).write_bytes(msgspec.json.encode(job))
        reply_file.touch()
        command = profile_command(tool, private, _OUR_RANGE, flags) + _worker_program(Path(scratch))
        try:
            status = run_under_nsys(command, worker_environment(job), log, job.options.timeout)
        except subprocess.TimeoutExpired:
            return worker.fail(
                "failed", f"Timed out after {job.options.timeout:.0f} s under nsys. To allow longer, raise --timeout."
            )
        finally:
            log.seek(0)
            keep_log(log, evidence_folder / store.LOG)
        replies = [line for line in reply_file.read_bytes().splitlines(keepends=True) if line.endswith(b"\n")]
    if replies:
        worker.accept(msgspec.json.decode(replies[-1].removeprefix(REPLY_MARK), type=Reply))
    if not worker.failure and len(replies) <= len(_STAGES):
        worker.fail(
            "failed", f"Under nsys the worker process {describe_exit(_signal_or_status(status))}. See {store.LOG}."
        )
    if not worker.failure:
        try:
            _export(tool, private, evidence_folder, names.CAPTURE)
        except DiagError as error:
            return worker.fail("failed", str(error))
        worker.evidence.tracing.trace = EXPORT
        worker.evidence.notes.append(_WHERE_REPORT_IS.format(private / REPORT))
        if worker.evidence.accelerator != "cuda":
            worker.evidence.warnings.append(_NO_KERNELS)


def capture_program(
    program: Sequence[str],
    *,
    out: PathLike | None = None,
    nsys: str | None = None,
    flags: Sequence[str] = (),
    capture_range: str | None = None,
    step: Sequence[str] = (),
    steps: int | None = None,
    window: str = "steps",
    timeout: float | None = None,
) -> Results:
    tool, choices = Nsys.find(nsys), step_choices(step, steps, window)
    make_options(timeout=timeout)
    if not shutil.which(program[0]):
        raise DiagError(f"{program[0]} was not found, or is not executable.")
    profile_command(tool, Path(), None, flags)
    if out and Path(out, EXPORT).exists():
        raise DiagError(f"{out} already holds {EXPORT}, and a run is never overwritten. Choose another --out.")
    name = Path(program[0]).name
    folder = store.new_folder(out, name)
    private = private_folder(name)
    keep_private([*flags, *program[1:]])
    command = profile_command(tool, private, _in_any_domain(capture_range), flags)
    status, problems, interrupted = None, [], False
    results = new_results("nsys", "", [Run(name=name)])
    try:
        try:
            status = _signal_or_status(run_under_nsys([*command, *program], dict(environ), _STDERR, timeout))
        except KeyboardInterrupt:
            interrupted = True
        if status:
            problems.append(f"The program {describe_exit(status)}.")
        _export(tool, private, folder, capture_range)
        results = diagnose_traces([folder / EXPORT], ReadOptions(choices))
    except subprocess.TimeoutExpired:
        problems.append(f"The program timed out after {timeout:.0f} s.")
    except DiagError as error:
        problems.append(str(error))
    results.command, results.script_status = "nsys", status
    results.target = " ".join([shlex.quote(program[0]), *without_values(program[1:])])
    results.interrupted = interrupted
    if (private / REPORT).exists():
        results.notes.append(_WHERE_REPORT_IS.format(private / REPORT))
    for run in results.runs:
        run.name, run.trace = run.name.replace(Path(EXPORT).stem, name, 1), run.trace and EXPORT
        run.source = None
        if run.step and not run.on_gpu:
            run.warnings.append(_NO_KERNELS)
        if problems:
            run.status, run.error = "failed", " ".join(problems)
    return publish(results, folder)


def _export(tool: Nsys, private: Path, folder: Path, capture_range: str | None) -> None:
    """nsys exits with 0 even where it wrote nothing."""
    if not (private / REPORT).exists():
        if raw := next(private.glob("*.qdstrm"), None):
            raise DiagError(
                f"nsys recorded the run, but could not turn its raw stream into a report: its importer is missing or "
                f"cannot start here. On a machine with a full Nsight Systems install, run `QdstrmImporter -i {raw}`, "
                "and give the .nsys-rep to `diag analyze`."
            )
        shutil.rmtree(private, ignore_errors=True)
        why = f"the range '{capture_range}' never began" if capture_range else "see its output for the reason"
        raise DiagError(f"nsys wrote no report: {why}.")
    export_for_sharing(tool, private / REPORT, folder / EXPORT)


def _in_any_domain(capture_range: str | None) -> str | None:
    return capture_range if not capture_range or "@" in capture_range else f"{capture_range}@*"


def _signal_or_status(status: int) -> int:
    """nsys reports a signal as a shell does."""
    return 128 - status if 128 < status < 160 else status
