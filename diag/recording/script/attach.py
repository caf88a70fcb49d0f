"""Attaches diag to a script that has just imported torch, and lets go of it at its end."""

import atexit
import sys
from pathlib import Path
from types import TracebackType

import msgspec

from diag.privacy import keep_private
from diag.recording.failures import Fault, fault_of
from diag.recording.instruments import accelerator
from diag.recording.launchers import rank_and_world
from diag.recording.plan import CUPTI_STAYS, ScriptSettings
from diag.recording.script.script_run import ScriptRun
from diag.recording.script.step_finder import StepFinder
from diag.recording.stopping import Stopper

_RANKS_END_TOGETHER = "With --stop, every rank ends after {} steps, but this rank needed more. Raise --traced."


def attach(encoded_settings: str) -> None:
    _Attachment(msgspec.json.decode(encoded_settings, type=ScriptSettings))


class _Attachment:
    def __init__(self, settings: ScriptSettings) -> None:
        keep_private(sys.orig_argv[len(sys.orig_argv) - settings.n_arguments :])
        self._settings, folder = settings, Path(settings.evidence_folder)
        options = {"step": settings.step, "simulate": settings.simulate}
        self._run = ScriptRun(folder, settings.plan, settings.name, dict(options), will_stop=settings.stop)
        self._finder = StepFinder(self._run, settings.step, self._stop_if_due if settings.stop else self._say_if_slowed)
        self._stopper = Stopper(folder)
        self._is_a_rank = rank_and_world() is not None
        atexit.register(self._at_exit)
        if settings.simulate:
            self._plain_excepthook, sys.excepthook = sys.excepthook, self._end_an_endless_loop

    def _stop_if_due(self) -> None:
        """Ranks end at a fixed step, however far each has measured: one that left first would fail the rest."""
        self._stopper.note_step()
        last_step = self._settings.plan.total + 1
        if self._finder.steps >= last_step if self._is_a_rank else self._run.done:
            self._run.close(_RANKS_END_TOGETHER.format(last_step))
            accelerator.synchronize(*accelerator.devices_in_use())
            self._stopper.end_this_process()

    def _say_if_slowed(self) -> None:
        if self._run.done and self._run.slows_what_follows():  # now, since the report comes only when the script ends
            print(f"diag: finished measuring. {CUPTI_STAYS}", file=sys.stderr)

    def _at_exit(self) -> None:
        if not self._run.recorder.is_forked:
            self._run.close(self._finder.advice())
            if isinstance(error := getattr(sys, "last_value", None), Exception):  # what the script died of
                self._run.explain(error)

    def _end_an_endless_loop(
        self, kind: type[BaseException], error: BaseException, stack: TracebackType | None
    ) -> None:
        """The simulator has stopped a loop whose steps diag has measured, so the script has nothing left to show."""
        if self._run.done and not self._run.recorder.is_forked and fault_of(error) == Fault.ENDLESS_READS:
            self._stopper.end_this_process()
        self._plain_excepthook(kind, error, stack)
