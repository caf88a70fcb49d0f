"""The runs and bare traces under a log folder, and their pages and annotated traces, made when first asked for."""

import hashlib
import os
import subprocess
import tempfile
import threading
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from diag import store
from diag.errors import DiagError
from diag.export.perfetto import write_annotated
from diag.processes import python_module
from diag.trace.recognise import looks_like_trace

ROOT_VARIABLE = "DIAG_VIEW_ROOT"  # what `diag view` shows; its log folder is a temporary one
_MAX_FOLDERS = 20_000
_INSIDE_A_RUN = ("cells", "trials")  # these hold runs of their own; the rest is the run's evidence


@dataclass(frozen=True)
class Entry:
    name: str
    path: Path
    modified: float

    @property
    def label(self) -> str:
        kind = "run" if self.path.is_dir() else "trace"
        name = self.path.name if self.name == "." else self.name
        return f"{name} ({kind}, {datetime.fromtimestamp(self.modified):%Y-%m-%d %H:%M})"


def entries(root: Path) -> dict[str, Entry]:
    """Newest first."""
    if root.is_file():
        return {".": Entry(".", root, root.stat().st_mtime)}
    found, seen = [], set[str]()
    for folder, subfolders, files in os.walk(root, followlinks=True):
        real = os.path.realpath(folder)
        if real in seen or len(seen) > _MAX_FOLDERS:
            subfolders.clear()
            continue
        seen.add(real)
        marker = next((name for name in (store.RESULTS, store.MANIFEST) if name in files), None)
        is_run = bool(marker) and store.is_run_folder(Path(folder))
        subfolders[:] = [name for name in subfolders if (name in _INSIDE_A_RUN if is_run else name[0] != ".")]
        paths = [Path(folder)] if is_run else [path for name in files if looks_like_trace(path := Path(folder, name))]
        for path in paths:
            name = os.fsencode(path.relative_to(root).as_posix()).decode(errors="replace")
            with suppress(FileNotFoundError):  # the tab lists the folder again and again, while others change it
                found.append(Entry(name, path, (path / str(marker) if is_run else path).stat().st_mtime))
    return _newest_first(found)


def entries_of_spec(spec: str) -> dict[str, Entry]:
    """For TensorBoard's --logdir_spec: folders with commas between them, each with an optional `name:` before it."""
    found = []
    for item in filter(None, spec.split(",")):
        name, colon, path = item.partition(":")
        prefix, root = (name, path) if colon and not item.startswith("/") else (item, item)
        for entry in entries(Path(root).expanduser()).values():
            found.append(replace(entry, name=prefix if entry.name == "." else f"{prefix}/{entry.name}"))
    return _newest_first(found)


def _newest_first(found: list[Entry]) -> dict[str, Entry]:
    return {entry.name: entry for entry in sorted(found, key=lambda entry: -entry.modified)}


class Analyses:
    """Nothing is written under the log folder, and a saved run is shown as it was saved."""

    def __init__(self, parent: str | None = None) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="diag-view-", dir=parent)
        self._lock = threading.Lock()

    def folder(self, entry: Entry) -> Path:
        """A run folder that has a page."""
        if (entry.path / store.REPORT_PAGE).is_file():
            return entry.path
        out = self._place(entry.path, entry.path.stat().st_ctime_ns)
        with self._lock:
            if not (out / store.REPORT_PAGE).exists():
                # In a process of its own, so that a large trace's memory does not stay in TensorBoard's.
                command = [*python_module("diag.cli.main"), "analyze", "--out", str(out), "--"]
                done = subprocess.run([*command, os.path.abspath(entry.path)], capture_output=True)
                if not (out / store.REPORT_PAGE).exists():
                    raise DiagError(done.stderr.decode(errors="replace").strip().rpartition("\n")[2])
        return out

    def views(self, entry: Entry) -> dict[str, object]:
        """The runs whose whole traces can be shown, and why others' cannot."""
        results = store.load_results(folder := self.folder(entry))
        lost = (store.why_trace_is_lost(results, run, folder) for run in results.runs)
        traces = [run.name for run in results.runs if store.trace_of(results, run, folder)]
        return {"traces": traces, "notice": next(filter(None, lost), "")}

    def annotated(self, entry: Entry, name: str) -> Path:
        results = store.load_results(folder := self.folder(entry))
        run = next((run for run in results.runs if run.name == name), None)
        if not (run and (trace := store.trace_of(results, run, folder))):
            raise DiagError(f"{entry.name} has no trace of {name}.")
        copy = self._place(folder, entry.modified, name).with_suffix(".json.gz")
        with self._lock:  # a bare trace has more details than its run keeps
            return (
                copy
                if copy.exists()
                else write_annotated(entry.path if entry.path.is_file() and run.source else trace, run, copy)
            )

    def _place(self, *key: object) -> Path:
        return Path(self._scratch.name, hashlib.sha256(ascii(key).encode()).hexdigest()[:20])
