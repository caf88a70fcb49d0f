"""Attaches diag to a script that has just imported torch, and lets go of it at its end."""

import atexit
import sys
from pathlib import Path
from types import TracebackType

import msgspec

from diag.privacy import keep_private
from diag.recording.failures import Fault, fault_of
from diag.recording.plan import CUPTI_STAYS, ScriptSettings
from diag.recording.script.script_run import ScriptRun
from diag.recording.script.step_finder import StepFinder
from diag.recording.stopping import end_this_process


def attach(encoded_settings: str) -> None:
    _Attachment(msgspec.json.decode(encoded_settings, type=ScriptSettings))


class _Attachment:
    def __init__(self, settings: ScriptSettings) -> None:
        keep_private(sys.orig_argv[len(sys.orig_argv) - settings.n_arguments :])
        self._settings, self._folder = settings, Path(settings.evidence_folder)
        options = {"step": settings.step, "simulate": settings.simulate}
        self._run = ScriptRun(self._folder, settings.plan, settings.name, dict(options))
        self._finder = StepFinder(self._run, settings.step, self._when_done)
        atexit.register(self._at_exit)
        if settings.simulate:
            self._plain_excepthook, sys.excepthook = sys.excepthook, self._end_an_endless_loop

    def _when_done(self) -> None:
        if self._settings.stop:
            end_this_process(self._folder)
        if self._run.slows_what_follows():  # now, since the report comes only when the script ends
            print(f"diag: measured. {CUPTI_STAYS}", file=sys.stderr)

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
            end_this_process(self._folder)
        self._plain_excepthook(kind, error, stack)
