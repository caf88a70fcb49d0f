"""Watches the user's other Python threads, which share the GIL with the one that runs the steps."""

import sys
import threading
from collections import Counter, defaultdict
from contextlib import suppress
from types import CodeType, FrameType

import psutil

from diag.evidence import BusyThread
from diag.recording import locations

Stack = list[tuple[CodeType, int | None]]  # innermost first


def stacks_now() -> dict[int, Stack]:
    """Of every thread. No frame is kept, and nothing here gives up the GIL.

    A frame that outlives its call delays its locals' destructors, and runs them on this thread. torch keeps guards in
    locals, as when it prints a tensor, and the script then fails.
    """
    return {thread: _as_stack(innermost) for thread, innermost in sys._current_frames().items()}


def stack_of(thread: int) -> Stack:
    """Empty for a thread that has ended."""
    innermost = sys._current_frames().get(thread)
    return _as_stack(innermost) if innermost else []


def _as_stack(innermost: FrameType) -> Stack:
    return [(frame.f_code, frame.f_lineno) for frame in locations.frames_from(innermost)]


class OtherThreads:
    def __init__(self) -> None:
        self._main, self._before_s = threading.get_ident(), _cpu_seconds()
        self._waits: list[bool] = []
        self._lines: defaultdict[int, Counter[tuple[str, int]]] = defaultdict(Counter)

    def look(self, late_s: float) -> None:
        """`late_s` is how long after its time the calling thread woke, which it needs the GIL for."""
        self._waits.append(late_s > sys.getswitchinterval() / 2)
        for thread, stack in stacks_now().items():
            own = (place for place in stack if locations.is_users(place[0].co_filename))
            if thread != self._main and (place := next(own, None)):
                self._lines[thread][place[0].co_filename, place[1] or 0] += 1

    def busiest(self) -> BusyThread | None:
        now_s = _cpu_seconds()
        used_s = {thread: now_s.get(thread, 0) - self._before_s.get(thread, 0) for thread in list(self._lines)}
        if not used_s:
            return None
        thread = max(used_s, key=used_s.__getitem__)
        at = locations.locate([self._lines[thread].most_common(1)[0][0]])
        return BusyThread(at=at, cpu_us=used_s[thread] * 1e6, gil_taken_share=sum(self._waits) / len(self._waits))


def _cpu_seconds() -> dict[int, float]:
    with suppress(psutil.Error):
        used = {thread.id: thread.user_time + thread.system_time for thread in psutil.Process().threads()}
        return {thread.ident or 0: used.get(thread.native_id or 0, 0) for thread in threading.enumerate()}
    return {}


def users_path(stack: Stack) -> tuple[tuple[str, int], ...]:
    """The user's files and lines, outermost first."""
    return tuple(
        (code.co_filename, line or 0) for code, line in reversed(stack) if locations.is_users(code.co_filename)
    )
