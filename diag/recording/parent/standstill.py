"""Looks at every process of a job whose steps have stopped. It sends no signal, and pauses nothing."""

import json
import shutil
import socket
import subprocess
import sysconfig
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from diag import store
from diag.errors import DiagError
from diag.job_evidence import ClockLog, Snapshot, StillProcess
from diag.privacy import redact
from diag.recording import control, locations
from diag.recording.control import Request
from diag.results import ThreadStack

SNAPSHOTS, _BETWEEN_SNAPSHOTS_S, _ANSWER_WAIT_S = 4, 0.75, 1.5
MAX_HELPERS = 128
_PY_SPY_TIMEOUT_S = 10


def look_at_job(script: int, clocks: dict[Path, ClockLog], ended: threading.Event) -> list[StillProcess]:
    """Empty if the job ends meanwhile."""
    family, host = _family_of(script), socket.gethostname()
    with_steps = {
        folder: StillProcess(pid=clock.pulse.pid, name=folder.name, folder=folder.name, step=clock.steps)
        for folder, clock in clocks.items()
        if not clock.pulse.has_ended and (clock.pulse.host != host or clock.pulse.pid in family)
    }
    local = {each.pid: each for folder, each in with_steps.items() if clocks[folder].pulse.host == host}
    helpers = [StillProcess(pid=pid, name=_name_of(family[pid])) for pid in family if pid not in local][:MAX_HELPERS]
    before, began_s = {pid: _work_done(process) for pid, process in family.items()}, time.monotonic()
    for _ in range(SNAPSHOTS):
        for folder, snapshot in _ask_for_stacks(list(with_steps), ended).items():
            each = with_steps[folder]
            each.snapshots.append(snapshot or _read_from_outside(each.pid if each.pid in local else None))
        if ended.wait(_BETWEEN_SNAPSHOTS_S):
            return []
    for each in (*local.values(), *helpers):
        (cpu_s, io_bytes), (cpu_before_s, io_before) = _work_done(family[each.pid]), before[each.pid]
        each.cpu_share, each.io_bytes = (
            abs(cpu_s - cpu_before_s) / (time.monotonic() - began_s),
            abs(io_bytes - io_before),
        )
    for each in helpers:
        each.snapshots += [_read_from_outside(each.pid)] if _is_python(family[each.pid]) and not ended.is_set() else []
    return [*with_steps.values(), *helpers] if with_steps else []


def _family_of(script: int) -> dict[int, psutil.Process]:
    with suppress(psutil.Error):
        first = psutil.Process(script)
        return {process.pid: process for process in (first, *first.children(recursive=True))}
    return {}


def _name_of(process: psutil.Process) -> str:
    """Not its command line, which may hold a token."""
    with suppress(psutil.Error):
        return redact(process.name())
    return "a process that has ended"


def _is_python(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return Path(process.exe()).name.startswith("python")
    return False


def _work_done(process: psutil.Process) -> tuple[float, int]:
    """Seconds of CPU time, with those of the children that it has waited for, and bytes read or written."""
    cpu_s, io_bytes = 0.0, 0
    with suppress(psutil.Error, AttributeError, OSError, ValueError):  # not every system counts the bytes
        cpu_s = sum(process.cpu_times()[:4])
        counters = process.io_counters()
        io_bytes = counters.read_chars + counters.write_chars
    return cpu_s, io_bytes


def _ask_for_stacks(folders: list[Path], ended: threading.Event) -> dict[Path, Snapshot | None]:
    """A process cannot answer while one of its threads keeps the GIL."""
    files = {folder: folder / store.CONTROL / control.SNAPSHOT for folder in folders}
    for folder in folders:
        with suppress(OSError):
            files[folder].unlink(missing_ok=True)
            control.send(folder, Request.STACKS)
    deadline, answers = time.monotonic() + _ANSWER_WAIT_S, dict[Path, Snapshot | None].fromkeys(folders)
    while not all(file.exists() for file in files.values()) and time.monotonic() < deadline and not ended.wait(0.05):
        pass
    for folder in folders:
        control.withdraw(folder, Request.STACKS)
        with suppress(DiagError):
            answers[folder] = store.load(files[folder], Snapshot)
    return answers


def _read_from_outside(pid: int | None) -> Snapshot:
    if pid is None:
        return Snapshot(unread="it is on another machine, and did not answer")
    if not (program := shutil.which("py-spy", path=sysconfig.get_path("scripts")) or shutil.which("py-spy")):
        return Snapshot(unread="py-spy is not installed")
    try:
        command = [program, "dump", "--json", "--nonblocking", "--pid", str(pid)]
        threads = json.loads(subprocess.run(command, capture_output=True, timeout=_PY_SPY_TIMEOUT_S).stdout)
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return Snapshot(unread="py-spy could not read it. That takes the right to trace it, and a Python that it knows")
    snapshot = Snapshot(is_from_outside=True)
    for thread in threads:
        frames = [locations.as_frame(each["filename"], each["line"], each["name"]) for each in thread["frames"]]
        if frames and not locations.is_diags(frames[-1].file):
            name = redact(thread["thread_name"] or "") or f"thread {thread['os_thread_id'] or thread['thread_id']}"
            snapshot.threads.append(
                ThreadStack(name=name, frames=[f for f in frames if not locations.is_diags(f.file)])
            )
    snapshot.sources = locations.sources_of(frame for thread in snapshot.threads for frame in thread.frames)
    return snapshot
