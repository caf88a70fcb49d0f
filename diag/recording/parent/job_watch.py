"""Follows a running job from outside, through the clocks that its processes save."""

import shutil
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from diag import store
from diag.errors import DiagError
from diag.job_evidence import ClockLog, Standstill
from diag.recording import stopping
from diag.recording.parent.standstill import look_at_job
from diag.recording.plan import RUNNING, ScriptSettings

HANG_AFTER_S = 30.0
_LONGEST_STEP_TIMES, _USUALLY_WITHIN_S = 10, 300.0  # NCCL ends a hung job after ten minutes
_POLL_S, _MARK_EVERY_S = 0.25, 60.0
_SETTLE_S = 2.0  # for the other processes to finish too, or for a short job to end
_LEAST_REFRESH_S = 30.0


class JobWatch:
    def __init__(
        self, settings: ScriptSettings, on_news: Callable[[], None], on_standstill: Callable[[], bool]
    ) -> None:
        """The callbacks run on a thread of their own. `on_standstill` answers whether the job hangs."""
        self.is_ready_to_stop = False
        self._settings, self._on_news, self._on_standstill = settings, on_news, on_standstill
        self._folder = Path(settings.evidence_folder)
        self._clocks: dict[Path, ClockLog] = {}
        self._modified_ns: dict[Path, int] = {}
        self._ended = threading.Event()
        self._progress = self._recordings = self._reported_progress = self._stood_at = 0
        self._still_s = self._looked_at_s = self._marked_s = self._stood_at_s = 0.0
        self._news_s: float | None = None
        self._reported_s: float | None = None
        self._standstill: Standstill | None = None
        self._lasting: Collection[str] | None = None
        self._hangs = False

    @contextmanager
    def following(self, script: int) -> Iterator[None]:
        self._mark_as_running(script)
        thread = threading.Thread(target=self._follow, args=(script,), daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._ended.set()
            thread.join()

    def finish(self, has_ended_well: bool) -> None:
        with suppress(OSError):
            (self._folder / RUNNING).unlink()
        for folder in self.evidence_folders():
            shutil.rmtree(folder / store.CONTROL, ignore_errors=True)
        if self._has_gone_on() or has_ended_well:
            self._end_standstill()

    def evidence_folders(self) -> list[Path]:
        self._read_clocks()
        return list(dict.fromkeys([self._folder, *self._clocks]))

    def _follow(self, script: int) -> None:
        began_s = polled_s = time.monotonic()
        while not self._ended.wait(_POLL_S):
            before_s, polled_s = polled_s, time.monotonic()
            with suppress(OSError, DiagError):  # the script may clear the folder, or fill the disk
                self._mark_as_running(script)
                self._note_progress(min(polled_s - before_s, 4 * _POLL_S))  # time in which diag was suspended is none
                if self._settings.stop:
                    self._prepare_to_stop(script)
                else:
                    self._report_news(polled_s - began_s)
                self._look_if_overdue(script)

    def _prepare_to_stop(self, script: int) -> None:
        """A process that the script started has waited only for its own saves. Its parent may be saving too."""
        if self._clocks and self._lasting is None:
            self._lasting = stopping.files_being_written(script)
        if not self.is_ready_to_stop and any(
            stopping.has_stopped(each) for each in self._clocks if each != self._folder
        ):
            stopping.let_saves_finish(partial(stopping.files_being_written, script), self._lasting or ())
            self.is_ready_to_stop = True

    def _mark_as_running(self, script: int) -> None:
        if time.monotonic() - self._marked_s > _MARK_EVERY_S:
            with suppress(OSError):
                (self._folder / RUNNING).write_text(str(script))
                self._marked_s = time.monotonic()

    def _read_clocks(self) -> int:
        """Returns a number that changes with every step of the job."""
        for file in self._folder.parent.glob(f"*/{store.CLOCK}"):
            with suppress(OSError, DiagError):
                is_another_ranks = self._folder.name.startswith("rank-") and not f"{file.parent.name}-".startswith(
                    f"{self._folder.name}-"
                )
                if not is_another_ranks and (modified_ns := file.stat().st_mtime_ns) != self._modified_ns.get(file):
                    self._clocks[file.parent], self._modified_ns[file] = store.load(file, ClockLog), modified_ns
        return sum(clock.pulse.steps_of_any_kind for clock in self._clocks.values())

    def _note_progress(self, elapsed_s: float) -> None:
        progress, before = self._read_clocks(), self._progress
        pulses = [(clock.pulse, clock.requests) for clock in self._clocks.values() if not clock.pulse.has_ended]
        is_waited_for = any(pulse.requests_in_work or not requests for pulse, requests in pulses)
        self._progress, self._still_s = progress, self._still_s + elapsed_s
        if progress != before or not is_waited_for:
            self._still_s = self._looked_at_s = 0
        if self._standstill and self._has_gone_on():
            self._end_standstill()

    def _has_gone_on(self) -> bool:
        """One step in each process is no sign of that: Ctrl-C ends a server's step too. Nor are steps saved late."""
        has_more = self._read_clocks() > self._stood_at + len(self._clocks)
        return has_more and any(clock.pulse.stepped_at_s > self._stood_at_s for clock in self._clocks.values())

    def _report_news(self, elapsed_s: float) -> None:
        """After each recording, and whenever the job has run twice as long as at the last report."""
        recordings = sum(clock.pulse.recordings_done for clock in self._clocks.values())
        if recordings != self._recordings:
            self._recordings, self._news_s = recordings, elapsed_s
        has_doubled = self._reported_s is not None and elapsed_s > max(2 * self._reported_s, _LEAST_REFRESH_S)
        has_settled = self._news_s is not None and elapsed_s - self._news_s > _SETTLE_S
        if has_settled or (has_doubled and self._progress != self._reported_progress):
            self._news_s, self._reported_s, self._reported_progress = None, elapsed_s, self._progress
            self._on_news()

    def _look_if_overdue(self, script: int) -> None:
        longest_s = max((clock.pulse.longest_us for clock in self._clocks.values()), default=0) / 1e6
        usual_s = min(_LONGEST_STEP_TIMES * longest_s, max(_USUALLY_WITHIN_S, 2 * longest_s))
        limit_s = max(self._settings.following.hang_after_s or HANG_AFTER_S, usual_s)
        if self._hangs or self._still_s < max(self._looked_at_s + limit_s, 1.25 * self._looked_at_s):
            return
        began_s = time.monotonic()
        processes = look_at_job(script, self._clocks, self._ended)
        self._looked_at_s = self._still_s = self._still_s + time.monotonic() - began_s
        if processes and self._read_clocks() == self._progress:
            self._standstill = Standstill(still_us=self._still_s * 1e6, longest_us=longest_s * 1e6, processes=processes)
            self._stood_at, self._stood_at_s = self._progress, time.time()
            store.save(self._folder / store.STANDSTILL, self._standstill)
            self._hangs = self._on_standstill()

    def _end_standstill(self) -> None:
        standstill, self._standstill, hung, self._hangs = self._standstill, None, self._hangs, False
        with suppress(OSError, DiagError):
            if standstill and hung:
                standstill.is_over, self._news_s = True, 0
                store.save(self._folder / store.STANDSTILL, standstill)
            elif standstill:
                (self._folder / store.STANDSTILL).unlink()
