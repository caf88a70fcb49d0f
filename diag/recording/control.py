"""Requests to a running process: files in a folder that only its own user can enter. Imports no torch."""

import os
import stat
from contextlib import suppress
from enum import Enum
from pathlib import Path

from diag.store import CONTROL, EVIDENCE_FOLDERS

SNAPSHOT = "snapshot.json"  # the answer to a request for stacks


class Request(Enum):
    TRACE = "trace"
    STACKS = "stacks"


def open_channel(evidence_folder: Path) -> None:
    (evidence_folder / CONTROL).mkdir(mode=0o700, parents=True, exist_ok=True)


def folders_with_channel(run: Path) -> list[Path]:
    return [channel.parent for channel in run.glob(f"{EVIDENCE_FOLDERS}/*/{CONTROL}")]


def send(evidence_folder: Path, request: Request) -> None:
    (evidence_folder / CONTROL / request.value).touch(mode=0o600)


def is_pending(evidence_folder: Path, request: Request) -> bool:
    return (evidence_folder / CONTROL / request.value).exists()


def withdraw(evidence_folder: Path, request: Request) -> None:
    with suppress(OSError):
        (evidence_folder / CONTROL / request.value).unlink()


def receive(evidence_folder: Path, request: Request) -> bool:
    """Whoever may write to the run folder could replace the channel's, so the request's owner counts too."""
    try:
        found = (evidence_folder / CONTROL / request.value).lstat()
    except OSError:
        return False
    if not stat.S_ISREG(found.st_mode) or found.st_uid not in (os.geteuid(), 0):
        return False
    withdraw(evidence_folder, request)
    return True
