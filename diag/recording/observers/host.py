"""Watches the process during the timed steps for what a few traced ones would miss: pauses, waiting and growth."""

import threading
import time
import weakref
from bisect import bisect
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from diag.evidence import HostLog
from diag.recording.instruments import process_state
from diag.recording.instruments.accelerator import allocator_statistics, is_asynchronous
from diag.recording.launchers import usable_cores
from diag.recording.observers.garbage_collector import timing_collections
from diag.recording.recorder import Recorder


class HostWatch:
    def __init__(self, recorder: Recorder, modules: list[torch.nn.Module], device: torch.device) -> None:
        self.log, self._recorder, self._device = HostLog(), recorder, device
        self._modules = [weakref.ref(module) for module in modules]
        self.step_began_s = time.perf_counter()
        self.thread: int | None = None if recorder.evidence.serves else threading.get_ident()  # None while it is idle
        self._step_ends_s: list[float] = []
        self._ran_us = 0.0

    @contextmanager
    def watching(self) -> Iterator[None]:
        log, hooks, held, thread = self.log, self._hooks(), self._held_bytes(), threading.get_native_id()
        ran_s, runnable_us = time.thread_time(), process_state.runnable_us()
        began = self.step_began_s = time.perf_counter()
        try:
            with timing_collections(log.collections, self._step_ends_s, self._is_in_a_step):
                yield
        finally:
            if not self._recorder.is_forked:
                serves = self._recorder.evidence.serves
                log.wall_us += sum(log.steps_us) if serves else (time.perf_counter() - began) * 1e6
                if threading.get_native_id() == thread and not serves:  # the clocks below are each thread's own
                    self._note_waiting(ran_s, runnable_us)
                log.added_hooks += self._hooks() - hooks
                log.added_bytes += self._held_bytes() - held
                log.debug_modes = process_state.debug_modes(is_asynchronous(self._device))
                log.threads, log.cores = torch.get_num_threads(), usable_cores()

    def begin_servers_step(self) -> None:
        self.step_began_s, self.thread = time.perf_counter(), threading.get_ident()

    def end_step(self, kind: str) -> None:
        now = time.perf_counter()
        self.log.steps_us.append((now - self.step_began_s) * 1e6)
        self.log.kinds.append(kind)
        self._step_ends_s.append(now)
        self.step_began_s, self.thread = now, None if self._recorder.evidence.serves else self.thread

    def _is_in_a_step(self, at_s: float) -> bool:
        """A server also collects garbage between the steps that are timed."""
        if not self._recorder.evidence.serves:
            return True
        step = bisect(self._step_ends_s, at_s)
        return step < len(self._step_ends_s) and at_s > self._step_ends_s[step] - self.log.steps_us[step] / 1e6

    def _note_waiting(self, ran_s: float, runnable_us: float | None) -> None:
        log = self.log
        if runnable_us is not None:
            log.runnable_us = (log.runnable_us or 0) + (process_state.runnable_us() or runnable_us) - runnable_us
        self._ran_us += (time.thread_time() - ran_s) * 1e6
        log.still_us = max(log.wall_us - self._ran_us - (log.runnable_us or 0), 0)

    def _hooks(self) -> int:
        kinds = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks")
        roots = [root for module in self._modules if (root := module()) is not None]
        holders = [each for root in roots for each in (*root.modules(), *root.parameters())]
        return sum(len(getattr(holder, kind, None) or ()) for holder in holders for kind in kinds)

    def _held_bytes(self) -> int:
        if self._device.type == "cuda":
            return allocator_statistics(self._device).get("allocated_bytes.all.current", 0)
        return int(psutil.Process().memory_info().rss)
