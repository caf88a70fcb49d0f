"""--stop: ends a script at once, with its workers. No `finally` block or exit handler runs, so none saves a model."""

import ctypes
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import psutil

MAX_SAVE_WAIT_S, MAX_RANK_WAIT_S = 30.0, 60.0
# How long a child runs on once it has been measured.
CHILD_WAIT_S = 5.0
SIBLINGS_WAIT_S = 15.0  # a server's other workers may get too few requests to be measured
HELPER_WAIT_S = 60.0  # a script's child may only be preparing its data
_POLL_S = 0.1
_LOG_QUIET_S, _SAVE_QUIET_S = 0.3, 10.0  # what has not changed for this long is taken to be idle
_LOG_GROWTH_BYTES = 2**16  # a file that grows by this much in a moment is no log
# In the evidence folder:
_STEPPING = ".stepping"  # until this rank has taken its last step
_STOPPED = ".stopped"  # with the machine's name and the ids of the frozen workers
_CLEANERS = ("resource_tracker", "torch_shm_manager")  # these free the workers' shared memory, and then end
_CLEANING_S = 3.0
_PR_SET_CHILD_SUBREAPER = 36


class Stopper:
    """In the script."""

    def __init__(self, evidence_folder: Path, is_the_script: bool) -> None:
        self._folder, self._is_the_script = evidence_folder, is_the_script
        self._lasting: Collection[str] | None = None
        self._measured_s = 0.0

    def note_step(self) -> None:
        """A file or a thread that is there from the first step on is a log or a service, and will not end."""
        if self._lasting is None:
            self._lasting = _work_under_way()
            with suppress(OSError):
                (self._folder / _STEPPING).touch()

    def is_due(self, may_be_a_helper: bool) -> bool:
        """Once this process has been measured. A helper's model must not end the job before the main one has run."""
        self._measured_s = self._measured_s or time.monotonic()
        if self._is_the_script:
            return True
        self.leave()
        others = [mark.parent.name for mark in self._folder.parent.glob(f"*/{_STEPPING}")]
        if "script" in others:  # it has steps of its own, and will end the job itself
            return False
        wait_s = HELPER_WAIT_S if may_be_a_helper else SIBLINGS_WAIT_S if others else CHILD_WAIT_S
        return time.monotonic() - self._measured_s > wait_s

    def leave(self) -> None:
        """No other process need wait for this one."""
        (self._folder / _STEPPING).unlink(missing_ok=True)

    def end_the_job(self, with_other_ranks: bool = False) -> NoReturn:
        """Its workers are frozen first, so that none reacts to its end. diag then kills them.

        Where a launcher would react to its end, it stays until diag has frozen and killed the whole job.
        """
        try:
            for stream in (sys.stdout, sys.stderr):
                with suppress(OSError, ValueError, AttributeError):
                    stream.flush()
            let_saves_finish(_work_under_way, self._lasting or ())
            frozen = _freeze_descendants(psutil.Process())
            if with_other_ranks:
                self._wait_for_other_ranks()
            (self._folder / _STOPPED).write_text(
                " ".join([socket.gethostname(), *(str(worker.pid) for worker in frozen)])
            )
            if not self._is_the_script:
                signal.raise_signal(signal.SIGSTOP)  # on this thread, or it could exit before the signal lands
        finally:
            os._exit(0)

    def _wait_for_other_ranks(self) -> None:
        """One that is still in its last step would get an error from this rank's end, and run its `finally` blocks."""
        self.leave()
        deadline = time.monotonic() + MAX_RANK_WAIT_S
        while any(self._folder.parent.glob(f"*/{_STEPPING}")) and time.monotonic() < deadline:
            time.sleep(_POLL_S)


def let_saves_finish(work_under_way: Callable[[], dict[str, int]], lasting: Collection[str]) -> None:
    """A thread or a worker may be halfway through a checkpoint, which has already replaced the last good one."""
    began_s = time.monotonic()
    before, changed_s, has_spoken = work_under_way(), began_s, False
    while before and time.monotonic() - began_s < MAX_SAVE_WAIT_S:
        time.sleep(_POLL_S)
        now = work_under_way()
        growth = {name: abs(size - before.get(name, -1)) for name, size in now.items()}
        moving = [name for name in now if growth[name] >= (_LOG_GROWTH_BYTES if name in lasting else 1)]
        if moving:
            before, changed_s = now, time.monotonic()
        awaited = [name for name in now if name not in lasting or name in moving]
        if time.monotonic() - changed_s > (_SAVE_QUIET_S if awaited else _LOG_QUIET_S):
            break
        if awaited and not has_spoken and time.monotonic() - began_s > 1:
            print(
                f"diag: waiting before stopping, because the script may be saving files: {', '.join(awaited)}",
                file=sys.stderr,
            )
            has_spoken = True
    if left := [name for name in work_under_way() if name not in lasting]:
        print(f"diag: stopping, although these have not finished: {', '.join(left)}", file=sys.stderr)


def adopt_orphans() -> set[psutil.Process]:
    """In diag, before the script starts, so that a worker whose parent has gone can still be found.

    Returns the children that diag has already, such as the `tee` of `> >(tee log)`. They are not the script's.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    return set(psutil.Process().children(recursive=True))


def has_stopped(evidence_folder: Path) -> bool:
    return (evidence_folder / _STOPPED).exists()


def kill_what_is_left(evidence_folders: Collection[Path], strangers: Collection[psutil.Process]) -> None:
    """In diag. A job that ended by itself keeps whatever it left running."""
    for folder in evidence_folders:
        with suppress(OSError):
            (folder / _STEPPING).unlink()
    marks = [folder / _STOPPED for folder in evidence_folders if has_stopped(folder)]
    if not marks:
        return
    workers = _freeze_descendants(psutil.Process(), strangers)
    for mark in marks:
        host, *pids = mark.read_text().split() or [""]
        for pid in pids if host == socket.gethostname() else ():
            with suppress(psutil.Error):
                workers.add(psutil.Process(int(pid)))
        mark.unlink()
    for worker in workers:
        with suppress(psutil.Error):
            worker.kill()
    psutil.wait_procs(_descendants(psutil.Process(), strangers), timeout=_CLEANING_S)


def _descendants(parent: psutil.Process, strangers: Collection[psutil.Process]) -> set[psutil.Process]:
    found = set(parent.children(recursive=True))
    for stranger in strangers:
        with suppress(psutil.Error):
            found -= {stranger, *stranger.children(recursive=True)}
    return found


def _freeze_descendants(parent: psutil.Process, strangers: Collection[psutil.Process] = ()) -> set[psutil.Process]:
    seen: set[psutil.Process] = set()
    frozen = set()
    while new := _descendants(parent, strangers) - seen:  # one may start another before it is frozen
        seen |= new
        for process in new:
            with suppress(psutil.Error):
                if not any(cleaner in word for word in process.cmdline() for cleaner in _CLEANERS):
                    process.suspend()
                    frozen.add(process)
    return frozen


def _work_under_way() -> dict[str, int]:
    """The files that are being written, with their sizes, and the threads that Python would wait for at exit."""
    own = (threading.current_thread(), threading.main_thread())
    threads = (thread for thread in threading.enumerate() if not thread.daemon and thread not in own)
    return files_being_written(os.getpid()) | {f"thread {thread.name}": 0 for thread in threads}


def files_being_written(pid: int) -> dict[str, int]:
    """By that process and its workers, with their sizes. Not those that are appended to, nor the standard streams."""
    family, sizes = [], {}
    with suppress(psutil.Error):
        family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    for process in family:
        with suppress(psutil.Error, OSError):
            for file in process.open_files():
                if file.fd > 2 and getattr(file, "mode", "r") in ("w", "r+") and not file.path.startswith("/dev/"):
                    sizes[file.path] = os.path.getsize(file.path)
    return sizes
