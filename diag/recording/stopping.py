"""--stop: ends a script at once, with its workers. No `finally` block or exit handler runs, so none saves a model."""

import ctypes
import os
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import psutil

MAX_WRITE_WAIT_S = 30.0
_QUIET_S = 0.3
_STOPPED = ".stopped"  # in the evidence folder, with the ids of the frozen workers
_CLEANERS = ("resource_tracker", "torch_shm_manager")  # these free the workers' shared memory, and then end
_CLEANING_S = 3.0
_PR_SET_CHILD_SUBREAPER = 36


def end_this_process(evidence_folder: Path) -> NoReturn:
    """In the script. Its workers are frozen first, so that none reacts to its end. diag then kills them."""
    this = psutil.Process()
    try:
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError, AttributeError):
                stream.flush()
        _let_writes_finish(this)
        frozen = _freeze_descendants(this)
        (evidence_folder / _STOPPED).write_text(" ".join(str(worker.pid) for worker in frozen))
    finally:
        os._exit(0)


def adopt_orphans() -> None:
    """In diag, before the script starts, so that a worker whose parent has gone can still be found."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def kill_what_is_left(evidence_folder: Path) -> None:
    """In diag, after the script. One that ended by itself keeps whatever it left running."""
    mark = evidence_folder / _STOPPED
    if not mark.exists():
        return
    workers = _freeze_descendants(psutil.Process())
    for pid in mark.read_text().split():
        with suppress(psutil.Error):
            workers.add(psutil.Process(int(pid)))
    mark.unlink()
    for worker in workers:
        with suppress(psutil.Error):
            worker.kill()
    psutil.wait_procs(psutil.Process().children(recursive=True), timeout=_CLEANING_S)


def _freeze_descendants(parent: psutil.Process) -> set[psutil.Process]:
    seen: set[psutil.Process] = set()
    frozen = set()
    while new := set(parent.children(recursive=True)) - seen:  # one may start another before it is frozen
        seen |= new
        for process in new:
            with suppress(psutil.Error):
                if not any(cleaner in word for word in process.cmdline() for cleaner in _CLEANERS):
                    process.suspend()
                    frozen.add(process)
    return frozen


def _let_writes_finish(script: psutil.Process) -> None:
    """A thread or a worker may be halfway through a checkpoint, which has already replaced the last good one."""
    deadline, before = time.monotonic() + MAX_WRITE_WAIT_S, _files_being_written(script)
    while before and time.monotonic() < deadline:
        time.sleep(_QUIET_S)
        before, now = _files_being_written(script), before
        if before == now:
            return
    if before:
        print(f"diag: stopping, although these files are still being written: {', '.join(before)}", file=sys.stderr)


def _files_being_written(script: psutil.Process) -> dict[str, int]:
    """With their sizes. Logs are left out: those are appended to, or are the standard streams."""
    sizes = {}
    for process in (script, *script.children(recursive=True)):
        with suppress(psutil.Error, OSError):
            for file in process.open_files():
                if file.fd > 2 and getattr(file, "mode", "r") in ("w", "r+") and not file.path.startswith("/dev/"):
                    sizes[file.path] = os.path.getsize(file.path)
    return sizes
