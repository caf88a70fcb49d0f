"""A process's name in the report, and its folder in the run."""

import ctypes
import multiprocessing
import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from diag.privacy import redact
from diag.recording.launchers import rank_and_world
from diag.recording.plan import MAX_PROCESSES, ScriptSettings

_PR_SET_PTRACER = 0x59616D61


@dataclass(frozen=True)
class Identity:
    name: str
    folder: Path
    rank: int | None


def own_identity(settings: ScriptSettings) -> Identity:
    """Of the process that diag started."""
    job = rank_and_world()
    name = f"rank {job[0]}" if job else _program() if settings.is_command else settings.name
    return Identity(name, Path(settings.evidence_folder), job and job[0])


def claim_identity(settings: ScriptSettings) -> Identity | None:
    """Of any other. None once the run has as many processes as it may."""
    own, rank = Path(settings.evidence_folder), _rank()
    is_under_a_rank = own.name.startswith("rank-")  # the variables of that rank are then inherited
    if rank is not None and not is_under_a_rank and _create(folder := own.with_name(f"rank-{rank}")):
        return Identity(f"rank {rank}", folder, rank)
    for number in range(1, MAX_PROCESSES + 1):
        if _create(folder := own.with_name(f"{own.name + '-' if is_under_a_rank else ''}process-{number}")):
            given = multiprocessing.current_process().name
            return Identity(
                f"{_program()} ({f'process {number}' if given == 'MainProcess' else redact(given)})", folder, None
            )
    return None


def let_diag_read_stacks(settings: ScriptSettings) -> None:
    """With Yama, only a process's ancestors may read its memory. py-spy is a child of diag's, and no ancestor."""
    if sys.platform == "linux" and settings.supervisor.is_alive():
        ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(settings.supervisor.pid), 0, 0, 0)


def _rank() -> int | None:
    distributed = torch.distributed
    if distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1:
        return int(distributed.get_rank())
    job = rank_and_world()
    return job and job[0]


def _create(folder: Path) -> bool:
    with suppress(FileExistsError):
        folder.mkdir(parents=True)
        return True
    return False


def _program() -> str:
    main = sys.modules.get("__main__")
    file = Path(getattr(main, "__file__", None) or os.path.basename(sys.executable))
    return file.parent.name if file.name == "__main__.py" else file.name
