"""Attaches diag to a process of the job that has just imported torch."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from diag.privacy import keep_private
from diag.recording.hooks.imports import ImportClock
from diag.recording.plan import RUNNING, ScriptSettings
from diag.recording.script.process import WatchedProcess


def attach(encoded_settings: str, imports: ImportClock, age_s: float) -> None:
    settings = msgspec.json.decode(encoded_settings, type=ScriptSettings)
    is_the_script = (
        os.getppid() == settings.supervisor.pid and settings.supervisor.is_alive() and not _is_adopted(settings)
    )
    if is_the_script or settings.is_job_running():
        keep_private([*sys.argv[1:], *_arguments_of_the_command(settings)])
        WatchedProcess(settings, is_the_script).run.observers.start_up.begin(age_s, imports)
    else:
        imports.stop()


def _is_adopted(settings: ScriptSettings) -> bool:
    """With --stop, diag becomes the parent of the job's orphans too."""
    with suppress(OSError, ValueError):
        return int(Path(settings.evidence_folder, RUNNING).read_text()) != os.getpid()
    return False


def _arguments_of_the_command(settings: ScriptSettings) -> list[str]:
    """A launcher may pass its own arguments on in any form, as in a file or through a pipe."""
    try:
        family = [psutil.Process(), *psutil.Process().parents()]
        words = next((each.cmdline() for each in family if each.ppid() == settings.supervisor.pid), [])
    except psutil.Error:
        return []
    return words[max(len(words) - settings.n_arguments, 0) :]
