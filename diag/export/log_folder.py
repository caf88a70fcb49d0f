"""The runs and bare traces under a log folder, and their pages and annotated traces, made when first asked for."""

import hashlib
import os
import subprocess
import tempfile
import threading
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from diag import store
from diag.errors import DiagError
from diag.export.trace_copies import write_annotated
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
            found.append(Entry(name, path, (path / str(marker) if is_run else path).stat().st_mtime))
    return {entry.name: entry for entry in sorted(found, key=lambda entry: -entry.modified)}


class Analyses:
    """Nothing is written under the log folder."""

    def __init__(self, parent: str | None = None) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="diag-view-", dir=parent)
        self._lock = threading.Lock()

    def folder(self, entry: Entry) -> Path:
        """A run folder with a page that is up to date."""
        changed = _changed_traces(entry)
        if (entry.path / store.REPORT_PAGE).is_file() and not changed:
            return entry.path
        sources = changed or [entry.path]
        out = self._place(*sources, *(source.stat().st_mtime_ns for source in sources))
        with self._lock:
            if not (out / store.REPORT_PAGE).exists():
                # In a process of its own, so that a large trace's memory does not stay in TensorBoard's.
                command = [*python_module("diag.cli.main"), "analyze", "--out", str(out), "--"]
                done = subprocess.run([*command, *map(os.path.abspath, sources)], capture_output=True)
                if not (out / store.REPORT_PAGE).exists():
                    raise DiagError(done.stderr.decode(errors="replace").strip().rpartition("\n")[2])
        return out

    def traced_runs(self, entry: Entry) -> list[str]:
        return [run.name for run in store.load_results(self.folder(entry)).runs if run.trace]

    def annotated(self, entry: Entry, name: str) -> Path:
        folder = self.folder(entry)
        run = next((run for run in store.load_results(folder).runs if run.name == name and run.trace), None)
        if run is None:
            raise DiagError(f"{entry.name} has no trace of {name}.")
        copy = self._place(folder, entry.modified, name).with_suffix(".json.gz")
        with self._lock:
            return copy if copy.exists() else write_annotated(folder, run, copy)

    def _place(self, *key: object) -> Path:
        return Path(self._scratch.name, hashlib.sha256(ascii(key).encode()).hexdigest()[:20])


def _changed_traces(entry: Entry) -> list[Path]:
    """All of an analysis's traces, if one is newer than it."""
    if not (entry.path / store.RESULTS).is_file() or (results := store.load_results(entry.path)).command != "analyze":
        return []
    traces = list(dict.fromkeys(entry.path / run.trace for run in results.runs if run.trace))
    times = [trace.stat().st_mtime for trace in traces if trace.is_file()]
    return traces if len(times) == len(traces) and max(times, default=0) > entry.modified else []
