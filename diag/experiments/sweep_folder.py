"""A sweep's folder: its plan, its lock, and which of its cells can be used again."""

import hashlib
import os
import sys
import time
from collections.abc import Iterable
from pathlib import Path

import msgspec
from filelock import BaseFileLock, FileLock, Timeout
from msgspec.structs import replace

from diag import store
from diag.errors import DiagError
from diag.recording.imported_code import UNKNOWN, Stamps, changed_since, stamps_in
from diag.recording.options import Options
from diag.results import SCHEMA_VERSION, Results
from diag.store import PathLike

PLAN, CELLS = "sweep.json", "cells"
_IN_USE = "Another sweep is running in {}. Wait for it to finish, or choose another --out."


class Plan(msgspec.Struct, kw_only=True):
    schema_version: int = SCHEMA_VERSION
    target: str
    backends: list[str]
    points: list[Options]
    imports_from: str = ""  # a digest of the interpreter and of where it looks for modules
    created: str = ""
    finished: bool = False

    def same_work(self, other: "Plan") -> bool:
        return replace(self, created="", finished=False) == replace(other, created="", finished=False)


class SweepFolder:
    """It is locked, so that an identical sweep cannot take it over while this one lives."""

    def __init__(self, path: Path, plan: Plan, lock: BaseFileLock, notes: list[str]) -> None:
        self.path, self.plan, self.lock, self.notes = path, plan, lock, notes
        self._stamps: Stamps = {}

    def cell(self, name: str) -> Path:
        return self.path / CELLS / name

    def finished_cell(self, name: str) -> Results | None:
        folder = self.cell(name)
        if (folder / store.RESULTS).exists() and not (saved := store.load_results(folder)).interrupted:
            return saved
        set_aside(folder)
        return None

    def code_that_differs(self, name: str) -> str | None:
        """A file that was not the same for this cell as for those asked about before it, if there is one."""
        for stamps in stamps_in(self.cell(name)):
            for file, stamp in stamps.items():
                if stamp == UNKNOWN or self._stamps.setdefault(file, stamp) != stamp:
                    return file
        return None

    def save(self, finished: bool) -> None:
        store.save(self.path / PLAN, replace(self.plan, finished=finished))


def cell_name(point: Options) -> str:
    parts = (point.batch_size and f"b{point.batch_size}", point.seq_len and f"s{point.seq_len}", point.dtype)
    return "-".join(str(part) for part in parts if part) or "default"


def set_aside(folder: Path) -> None:
    """A cell that did not finish. A folder that diag did not make is never moved."""
    if (folder / store.MANIFEST).exists():
        folder.rename(folder.with_name(f"{folder.name}.interrupted-{time.time_ns()}"))
    else:
        _refuse_if_taken([folder])


def open_sweep(target: str, backends: list[str], points: list[Options], out: PathLike | None) -> SweepFolder:
    """The folder of an unfinished sweep of the same work and the same code, or else a new one."""
    places = ascii([sys.executable, os.getcwd(), os.environ.get("PYTHONPATH")]).encode()
    wanted = Plan(target=target, backends=backends, points=points, imports_from=hashlib.sha256(places).hexdigest())
    notes: list[str] = []
    candidates = [Path(out, PLAN)] if out else sorted(store.DEFAULT_ROOT.glob(f"*/{PLAN}"), reverse=True)
    for file in filter(Path.exists, candidates):
        try:
            saved = store.load(file, Plan)
        except DiagError:
            if out:
                raise
            continue
        state = (
            "a finished sweep" if saved.same_work(wanted) else "a sweep with a different target, environment or options"
        )
        if saved.same_work(wanted) and not saved.finished:
            if changed := _changed_code(file.parent, points):
                state = f"a sweep that ran before {changed} changed"
                notes = notes or [f"{file.parent} holds {state}, so diag did not resume it."]
            elif lock := _locked(file.parent):
                return SweepFolder(file.parent, saved, lock, [])
            elif out:
                raise DiagError(_IN_USE.format(out))
        if out:
            raise DiagError(f"{out} holds {state}, and a run is never overwritten. Choose another --out.")
    _refuse_if_taken(Path(out, CELLS, cell_name(point)) for point in points if out)
    path = store.new_folder(out, f"sweep-{Path(target).stem}")
    if not (lock := _locked(path)):
        raise DiagError(_IN_USE.format(path))
    folder = SweepFolder(path, replace(wanted, created=store.now()), lock, notes)
    folder.save(finished=False)
    return folder


def _changed_code(folder: Path, points: list[Options]) -> str | None:
    cells = (cell for point in points if ((cell := folder / CELLS / cell_name(point)) / store.RESULTS).exists())
    pairs = {pair for cell in cells for stamps in stamps_in(cell) for pair in stamps.items()}
    return next(filter(None, (changed_since({file: stamp}) for file, stamp in sorted(pairs))), None)


def _refuse_if_taken(folders: Iterable[Path]) -> None:
    for folder in folders:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise DiagError(
                f"{folder} already exists and does not belong to this sweep. Move it, or choose another --out."
            )


def _locked(folder: Path) -> BaseFileLock | None:
    lock = FileLock(folder / f".{PLAN}.lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        return None
    return lock
