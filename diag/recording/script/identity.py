"""A process's name in the report, and its folder in the run."""

import ctypes
import multiprocessing
import os
import shutil
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from diag import store
from diag.privacy import redact
from diag.recording.launchers import rank_and_world
from diag.recording.plan import MAX_PROCESSES, ScriptSettings

_BRIEF_PROCESSES = 4  # whose folders are kept, to say why they were not timed
_PR_SET_PTRACER = 0x59616D61


@dataclass(frozen=True)
class Identity:
    name: str
    folder: Path
    rank: int | None
    is_spare: bool = False

    def give_way(self) -> None:
        """It ran too few steps to be timed. Many such helpers must not use up the rows."""
        if self.is_spare:
            shutil.rmtree(self.folder, ignore_errors=True)


def own_identity(settings: ScriptSettings) -> Identity:
    """Of the process that diag started."""
    job = rank_and_world()
    name = f"rank {job[0]}" if job else _program() if settings.is_command else settings.name
    return Identity(name, Path(settings.evidence_folder), job and job[0])


def claim_identity(settings: ScriptSettings, is_fork_of_a_rank: bool) -> Identity | None:
    """Of any other. None once the run has as many processes as it may."""
    own, rank = Path(settings.evidence_folder), rank_of_this_process()
    is_under_a_rank = own.name.startswith("rank-")
    is_helper = is_under_a_rank or is_fork_of_a_rank or (not _has_joined_a_group() and _has_inherited_its_rank())
    if rank is not None and not is_helper and _create(folder := own.with_name(f"rank-{rank}")):
        return Identity(f"rank {rank}", folder, rank)
    for number in range(1, MAX_PROCESSES + 1):
        if _create(folder := own.with_name(f"{own.name + '-' if is_under_a_rank else ''}process-{number}")):
            given = multiprocessing.current_process().name
            name = f"{_program()} ({f'process {number}' if given == 'MainProcess' else redact(given)})"
            return Identity(name, folder, None, is_spare=number > _BRIEF_PROCESSES)
    with suppress(OSError):
        (own / store.MORE_PROCESSES).touch()
    return None


def let_diag_read_stacks(settings: ScriptSettings) -> None:
    """With Yama, only a process's ancestors may read its memory. py-spy is a child of diag's, and no ancestor."""
    if sys.platform == "linux" and settings.supervisor.is_alive():
        ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(settings.supervisor.pid), 0, 0, 0)


def rank_of_this_process() -> int | None:
    job = rank_and_world()
    return int(torch.distributed.get_rank()) if _has_joined_a_group() else job and job[0]


def _has_joined_a_group() -> bool:
    distributed = torch.distributed
    return bool(distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1)


def _has_inherited_its_rank() -> bool:
    """From a Python process that started it. A shell in between is no rank."""
    with suppress(psutil.Error, StopIteration):
        pythons = (each for each in psutil.Process().parents() if Path(each.exe()).name.startswith("python"))
        return "RANK" in os.environ and next(pythons).environ().get("RANK") == os.environ["RANK"]
    return False


def _create(folder: Path) -> bool:
    with suppress(FileExistsError):
        folder.mkdir(parents=True)
        return True
    return False


def _program() -> str:
    main = sys.modules.get("__main__")
    file = Path(getattr(main, "__file__", None) or os.path.basename(sys.executable))
    return file.parent.name if file.name == "__main__.py" else file.name
