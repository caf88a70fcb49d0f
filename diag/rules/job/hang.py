from collections.abc import Iterator

from diag.evidence import Location
from diag.job_evidence import Collectives, Standstill, StillProcess
from diag.results import Caller, Finding, Frame, ProcessStacks, ThreadStack
from diag.rules import needs
from diag.rules.rule import Rule
from diag.units import duration, listed

RULE = Rule(
    code="hang",
    topic="a hang",
    meaning="The job's steps have stopped, and none of its processes is doing any work. diag never ends the job.",
    evidence="No process has finished a step for 30 seconds (--hang-after), and for ten times the longest step so far. "
    "diag then looks at every process four times. The job does not hang if any of them computes, reads or writes, as "
    "in an evaluation or a compile, or is in a debugger, or if it is only waiting for input. If the steps go on later, "
    "or the job ends well, the finding becomes a note.",
    fix="Find what this line waits for, in the stacks of the other threads and processes.",
    needs=(needs.whole_run,),
)
BUSY_CPU_SHARE, BUSY_IO_BYTES = 0.15, 1e6  # threads that only poll, and logs, stay under these
_COLLECTIVES, _LOADER, _FETCHER = (
    "torch/distributed/",
    "torch/utils/data/dataloader.py",
    "torch/utils/data/_utils/fetch.py",
)
_NOT_REACHED_FIX = (
    "Find why this rank stays here. If it is meant to skip the collective, every rank must skip it: look for a branch "
    "on the rank or on the data, or for loaders of different lengths."
)
_ALL_WAIT_FIX = (
    "Make every rank call the same collectives in the same order. Look for a branch on the rank or on the data, or for "
    "loaders of different lengths. If they already do, check the network. NCCL logs it with NCCL_DEBUG=INFO."
)
_WORKER_FIX = (
    "Give the read or the lock on this line a timeout. DataLoader(timeout=...) turns such a hang into an error."
)


def is_hang(standstills: list[Standstill]) -> bool:
    processes = [process for standstill in standstills for process in standstill.processes]
    return any(map(_is_stuck, processes)) and not any(map(is_working, processes))


def is_working(process: StillProcess) -> bool:
    frames = [frame for snapshot in process.snapshots for thread in snapshot.threads for frame in thread.frames]
    if process.io_bytes > BUSY_IO_BYTES or any(frame.file.endswith("/bdb.py") for frame in frames):
        return True
    if len({each.network_wakes for each in process.snapshots}) > 1:
        return True
    stays = len({tuple(_frames(process, look)) for look in range(len(process.snapshots))}) == 1
    waits = stays and (_is_in(process, _COLLECTIVES, 1) or all(each.waits_for_device for each in process.snapshots))
    spins = bool(process.snapshots) and all(each.spins for each in process.snapshots)
    return process.cpu_share > BUSY_CPU_SHARE and not (waits or spins)


def _is_stuck(process: StillProcess) -> bool:
    if not (process.folder and (_frames(process) or process.snapshots[-1].unread)):  # its steps' thread has ended
        return False
    return process.snapshots[-1].is_in_step or _is_in(process, _COLLECTIVES) or _is_in(process, _LOADER)


def _frames(process: StillProcess, look: int = -1) -> list[Frame]:
    """Of the thread that runs the steps. Seen from outside, that is the first with a line of the user's."""
    snapshot = process.snapshots[look] if process.snapshots else None
    threads: list[ThreadStack] = snapshot.threads if snapshot else []
    if snapshot and snapshot.is_from_outside:
        threads = sorted(
            threads, key=lambda each: (not any(f.is_users for f in each.frames), each.name != "MainThread")
        )
        return threads[0].frames if threads else []
    return next((thread.frames for thread in threads if thread.runs_steps), [])


def _is_in(process: StillProcess, path: str, depth: int | None = None) -> bool:
    return any(frame.file.startswith(path) for frame in _frames(process)[:depth])


def location(process: StillProcess) -> Location:
    frames = _frames(process)
    own = [frame for frame in frames if frame.is_users]
    library = f"{frames[0].file}:{frames[0].line}" if frames and not frames[0].is_users else None
    if not own:
        return Location(library=library)
    source = process.snapshots[-1].sources.get(f"{own[0].file}:{own[0].line}")
    callers = tuple(Caller(frame.file, frame.line) for frame in own[1:])
    return Location(file=own[0].file, line=own[0].line, source=source, library=library, callers=callers)


class Job:
    """The processes of a standstill, with the names and ranks of their rows."""

    def __init__(self, standstills: list[Standstill], rows: dict[str, tuple[str, int | None]]) -> None:
        self.processes = [process for standstill in standstills for process in standstill.processes]
        self.with_steps = [process for process in self.processes if process.folder in rows]
        self._rows, self._standstill = rows, max(standstills, key=lambda each: each.still_us)
        self._ranks = {rank: each for each in self.with_steps if (rank := rows[each.folder or ""][1]) is not None}

    def name(self, process: StillProcess) -> str:
        return self._rows[process.folder][0] if process.folder in self._rows else f"{process.name} (pid {process.pid})"

    def stacks(self) -> Iterator[ProcessStacks]:
        for process in self.processes:
            last, rank = (
                process.snapshots[-1] if process.snapshots else None,
                self._rows.get(process.folder or "", ("", None))[1],
            )
            yield ProcessStacks(
                pid=process.pid,
                name=self.name(process),
                rank=rank,
                step=process.step,
                collective=self._not_reached(process) or self._inside(process) if rank is not None else None,
                threads=last.threads if last else [],
                unread=last.unread if last else "it is not a Python process",
            )

    def finding(self) -> tuple[StillProcess, Finding]:
        """With the process whose row it belongs to."""
        stuck = [process for process in self.with_steps if _is_stuck(process)] or self.with_steps
        waiting = [process for process in self._ranks.values() if self._inside(process)]
        late = [process for process in self._ranks.values() if self._not_reached(process) and process not in waiting]
        culprit = (late or [process for process in stuck if process not in waiting] or stuck)[0]
        who, at, fix, cause = self.name(culprit), location(culprit), RULE.fix, "blocked"
        words = f"{who} is at this line" if at.file else f"{who} is in {at.library or 'code that diag could not read'}"
        if culprit in late:
            words += f", and {self._not_reached(culprit)}, in which {self._names(waiting)} waiting."
            fix, cause = _NOT_REACHED_FIX, "rank-not-arrived"
        elif culprit in waiting:
            words, fix, cause = self._all_waiting(waiting), _ALL_WAIT_FIX, "collective"
        else:
            words += "."
        workers = (
            each for each in self.processes if not each.folder and _is_in(each, _FETCHER) and location(each).file
        )
        if _is_in(culprit, _LOADER) and (worker := next(workers, None)):
            words = f"{who} waits for its DataLoader, whose worker (pid {worker.pid}) is at this line."
            at, fix, cause = location(worker), _WORKER_FIX, "loader-worker"
        or_later = " or later" * any(each.is_from_outside or bool(each.unread) for each in culprit.snapshots)
        lead = (
            f"No step has ended for {duration(self._standstill.still_us)}, since step {culprit.step:,}{or_later}. "
            f"The longest before took {duration(self._standstill.longest_us)}."
        )
        words = f"R{words[1:]}" if words.startswith("rank ") else words
        return culprit, RULE.finding(f"{lead} {words}", at, fix=fix, cause=cause)

    def _names(self, processes: list[StillProcess]) -> str:
        return f"{listed(list(map(self.name, processes)), 3)} {'is' if len(processes) == 1 else 'are'}"

    def _all_waiting(self, waiting: list[StillProcess]) -> str:
        by_place: dict[tuple[object, ...], list[StillProcess]] = {}
        for process in waiting:
            by_place.setdefault((self._inside(process), location(process).line), []).append(process)
        parts = [
            f"{self._names(own)} {what}{f' at line {line}' if line else ''}" for (what, line), own in by_place.items()
        ]
        return f"{listed(parts, 3)}."

    def _groups(self, process: StillProcess) -> dict[str, Collectives]:
        return process.snapshots[-1].groups if process.snapshots else {}

    def _collective(self, process: StillProcess) -> tuple[str, Collectives | None] | None:
        """The Flight Recorder knows it even where the thread has gone on to wait for the GPU."""
        groups = self._groups(process)
        for group in groups.values():
            if group.unfinished:
                return group.unfinished, group
        ahead = [
            own for name, own in groups.items() if any(own.begun > other.begun for other in self._views(name, own))
        ]
        called = [frame.function for frame in _frames(process) if frame.file.endswith("distributed_c10d.py")]
        if not (called or ahead):
            return None
        candidates = ahead or list(groups.values())
        return called[-1] if called else "a collective", candidates[0] if len(candidates) == 1 else None

    def _views(self, name: str, own: Collectives) -> list[Collectives]:
        """The same group, as its ranks see it."""
        views = (self._groups(self._ranks[rank]).get(name) for rank in own.ranks if rank in self._ranks)
        return [view for view in views if view and view.ranks == own.ranks]

    def _inside(self, process: StillProcess) -> str | None:
        return f"in {_numbered(*found)}" if (found := self._collective(process)) else None

    def _not_reached(self, process: StillProcess) -> str | None:
        if self._collective(process):
            return None
        rank = self._rows[process.folder or ""][1]
        for other in self._ranks.values():
            if (found := self._collective(other)) and (found[1] is None or rank in found[1].ranks):
                return f"has not reached {_numbered(*found)}"
        return None


def _numbered(collective: str, group: Collectives | None) -> str:
    return f"{collective} (number {group.begun:,} of its group)" if group else collective
