"""Diagnosing somebody's own loop: from inside with capture(), or from outside with run_script()."""

import atexit
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from diag import store
from diag.api.saving import make_way_for_a_retry
from diag.diagnose.across_runs import new_results
from diag.diagnose.folder import diagnose_evidence, diagnose_folder, diagnose_unsaved
from diag.errors import DiagError
from diag.evidence import Evidence, Manifest
from diag.gpus import parse_gpus
from diag.privacy import keep_private
from diag.processes import describe_exit
from diag.recording.isolation.private_files import PrivateFiles
from diag.recording.launchers import rank_and_world
from diag.recording.options import check_syntax
from diag.recording.parent.script_process import python_command, run_to_its_end, script_environment
from diag.recording.plan import ScriptSettings, StepPlan, claim_evidence_folder
from diag.recording.simulator.environment import compiler_caches, prepare_simulator
from diag.report.publish import publish
from diag.results import Results
from diag.store import PathLike

if TYPE_CHECKING:
    from diag.recording.script.script_run import ScriptRun


class Capture:
    """Call step() at the end of each step. `results` is there once the block has ended."""

    def __init__(self, out: PathLike | None, plan: StepPlan) -> None:
        self._out, self._plan = out, plan
        self._run: ScriptRun | None = None
        self._evidence: Evidence | None = None  # once the block has ended
        self._results: Results | None = None

    def __enter__(self) -> "Capture":
        from diag.recording.hooks.kineto import is_profiling
        from diag.recording.script.script_run import ScriptRun

        if is_profiling():
            raise DiagError(
                "A profiler is already running, and only one can run at a time. Stop it, or give its trace to "
                "diag.analyze()."
            )
        script = Path(sys.argv[0] if sys.argv and sys.argv[0].endswith(".py") else "capture").name
        folder, self._evidence_folder = claim_evidence_folder(Path(self._out) if self._out else None, script)
        self._folder = folder.resolve()
        keep_private(sys.argv[1:])
        self._run = ScriptRun(self._evidence_folder, self._plan, script, is_from_start=False)
        return self

    def step(self) -> None:
        if self._run is None:
            raise DiagError("Call step() inside `with diag.capture() as run:`.")
        self._run.step()

    @property
    def done(self) -> bool:
        """Whether diag has all the steps that it needs."""
        return self._evidence is not None or bool(self._run and self._run.done)

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        run, self._run = self._run, None
        assert run
        if run.recorder.is_forked:
            return
        run.close()
        self._evidence = run.evidence
        if kind:  # the script may have little time left to save its work
            atexit.register(self._write_report, os.getpid())
        else:
            self._write_report(os.getpid())

    def _write_report(self, process: int) -> None:
        """No fault of diag's may keep the script from what follows the block."""
        from diag.recording.recorder import is_from_signal_handler

        try:
            if os.getpid() == process:
                _ = self.results
        except Exception as error:
            if is_from_signal_handler(error):
                raise
            print(f"diag wrote no report ({error!r}). The recorded data is in {self._folder}.", file=sys.stderr)

    @property
    def results(self) -> Results:
        if self._evidence is None:
            raise DiagError("The results are ready only after the `with` block.")
        if self._results is None:
            try:
                self._results = _conclude(self._folder, self._evidence_folder)
            except DiagError as unreadable:  # the run folder may have gone
                manifest = store.new_manifest("run", self._evidence.name)
                self._results = diagnose_unsaved(manifest, [self._evidence], str(unreadable))
        return self._results

    def __repr__(self) -> str:
        return str(self.results) if self._evidence else "<diag capture, not finished>"

    def _repr_html_(self) -> str | None:
        return self.results._repr_html_() if self._evidence else None


def capture(
    out: PathLike | None = None,
    *,
    warmup: int = StepPlan.warmup,
    timed: int = StepPlan.timed,
    traced: int = StepPlan.traced,
    max_events: int | None = None,
) -> Capture:
    """Skips `warmup` steps, times `timed` with no profiler, traces `traced`, and then leaves the loop alone."""
    return Capture(out, StepPlan(warmup, timed, traced, max_events))


def run_script(
    target: str,
    arguments: Sequence[str] = (),
    *,
    is_module: bool = False,
    step: str | None = None,
    plan: StepPlan | None = None,
    stop: bool = False,
    simulate: str | None = None,
    out: PathLike | None = None,
    output_to_stderr: bool = False,
) -> Results:
    if not is_module:
        if not Path(target).is_file():
            raise DiagError(f"{target} does not exist. For a module, use -m; for torchrun, see `diag run --help`.")
        check_syntax(Path(target))
    if simulate is not None:
        parse_gpus(simulate)
        prepare_simulator()
    name = target if is_module else Path(target).name
    folder, evidence_folder = claim_evidence_folder(Path(out) if out else None, target)
    keep_private(arguments)
    settings = ScriptSettings(str(evidence_folder), name, plan or StepPlan(), len(arguments), step, stop, simulate)
    command, environment = python_command(target, arguments, is_module), script_environment(target, is_module, settings)
    files = PrivateFiles(_shared(evidence_folder), folder if rank_and_world() else None) if simulate else None
    try:
        status, interrupted = run_to_its_end(
            command, files.command([]) if files else [], environment, settings, output_to_stderr
        )
    finally:
        where_writes_went = files and files.finish()

    file, job = evidence_folder / store.EVIDENCE, rank_and_world()
    evidence = Evidence(name=f"rank {job[0]}" if job else name, rank=job and job[0], status="failed")
    evidence = store.load(file, Evidence) if file.exists() else evidence
    if status and not interrupted:
        kept = " What was captured before that is kept." if evidence.timing.rounds_us or evidence.tracing.trace else ""
        evidence.status, evidence.error = "failed", f"The script {describe_exit(status)}.{kept}"
    elif not file.exists():
        evidence.error = "The script never imported torch, or exited before diag could save its measurements."
    evidence.notes += [where_writes_went] if where_writes_went else []
    manifest = store.new_manifest("run", target)
    try:
        is_kept = (folder / store.MANIFEST).exists()
        manifest = store.load(folder / store.MANIFEST, Manifest) if is_kept else manifest
        manifest.script_status, manifest.interrupted = status, interrupted
        store.save(file, evidence)
        if job is None or not is_kept:
            store.save(folder / store.MANIFEST, manifest)
    except DiagError as error:
        results = diagnose_unsaved(manifest, [evidence], str(error))
    else:
        results = _conclude(folder, evidence_folder)
    results.script_status, results.interrupted = status, interrupted
    if results.unsaved and job is None:
        make_way_for_a_retry(results, folder)
    return results


def _shared(evidence_folder: Path) -> list[Path]:
    """The folders that a simulated script really writes to. The ranks of one machine have one view between them."""
    return [evidence_folder.parent if rank_and_world() else evidence_folder, compiler_caches()]


def _conclude(folder: Path, evidence_folder: Path) -> Results:
    """Of several ranks, each reports on itself, and whichever finds them all there writes the joint report."""
    job = rank_and_world()
    if job is None:
        return publish(diagnose_folder(folder), folder)
    own = new_results(
        "run",
        store.load(folder / store.MANIFEST, Manifest).target,
        [diagnose_evidence(evidence_folder, evidence_folder).run],
    )
    own.notes.append(f"This is one rank of {job[1]}. For a table of all ranks, run: diag analyze {folder}")
    publish(own, evidence_folder)
    if len(list(folder.glob(f"{store.EVIDENCE_FOLDERS}/*/{store.RESULTS}"))) == job[1]:
        publish(diagnose_folder(folder), folder)
    return own
