"""Saves results with their own evidence, so that the folder can be moved or sent."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from diag import store
from diag.diagnose.trace_file import keep_evidence
from diag.errors import DiagError
from diag.report.publish import publish
from diag.results import Results
from diag.store import PathLike
from diag.trace.read import read_trace


@dataclass(frozen=True)
class NewFolder:
    """For the `out` of a user who named none: a folder in diag-runs/."""

    label: str


Out = PathLike | NewFolder | None


@contextmanager
def staging(out: Out) -> Iterator[Path | None]:
    """Where evidence waits until the results are in, so that bad input leaves no run folder."""
    if not isinstance(out, NewFolder):
        store.check_free(out)
    with tempfile.TemporaryDirectory(prefix="diag-") as scratch:
        yield Path(scratch) if out else None


def save(results: Results, out: Out, stage: Path | None) -> Results:
    if not (out and stage):
        return results
    if not isinstance(out, NewFolder):
        return _publish_with_evidence(results, store.new_folder(out, ""), stage)
    try:
        reasons = _publish_with_evidence(results, store.new_folder(None, out.label), stage).unsaved
    except DiagError as error:
        reasons = [str(error)]
    results.notes += [f"Nothing was saved. {reason}" for reason in reasons]  # the user asked for no folder
    results.unsaved = []
    return results


def make_way_for_a_retry(results: Results, folder: Path) -> None:
    """After a full disk, the same command must work. Renaming needs no space, and loses nothing."""
    with suppress(OSError, ValueError):
        if store.holds_only_a_run(folder):
            places = (folder.with_name(f"{folder.name}.incomplete-{number}") for number in count(1))
            moved = folder.rename(next(place for place in places if not place.exists()))
            results.folder = results.folder and str(moved)
            results.notes.append(f"What was recorded is now in {moved}, so that you can run the same command again.")


def stage_traces(results: Results, folder: Path, stage: Path) -> None:
    """Those of the run saved in `folder`. An absolute path is the user's own file, so only its events are kept."""
    staged: dict[str, str | None] = {}
    for run in results.runs:
        if run.trace and run.trace not in staged:
            trace, is_ours = folder / run.trace, not Path(run.trace).is_absolute()
            try:
                kept = (
                    shutil.copy(trace, tempfile.mkdtemp(dir=stage))
                    if is_ours
                    else keep_evidence(read_trace(trace), trace, stage)
                )
                staged[run.trace] = str(kept)
            except (OSError, DiagError) as error:
                staged[run.trace] = None
                run.notes.append(f"The new run folder has no copy of this run's trace: {error}")
        run.trace = staged.get(run.trace or "")


def _publish_with_evidence(results: Results, folder: Path, stage: Path) -> Results:
    evidence, is_ours = folder / store.EVIDENCE_FOLDERS, not (folder / store.EVIDENCE_FOLDERS).exists()
    staged = dict.fromkeys(
        Path(run.trace) for run in results.runs if run.trace and Path(run.trace).is_relative_to(stage)
    )
    places = {
        str(trace): Path(store.EVIDENCE_FOLDERS, str(number), trace.name) for number, trace in enumerate(staged, 1)
    }
    try:
        for trace, place in places.items():
            (folder / place).parent.mkdir(parents=True)
            shutil.move(trace, folder / place)
    except OSError as error:
        results.unsaved.append(f"Cannot write {evidence}: {error.strerror}.")
    for run in results.runs:
        run.trace = places[run.trace].as_posix() if run.trace in places and not results.unsaved else None
    if not results.unsaved:
        publish(results, folder)
    if results.unsaved and is_ours:  # so that the same command can be run again
        shutil.rmtree(evidence, ignore_errors=True)
    return results
