"""What torchrun, srun and mpirun say about this process's place in a job. No collective is needed to learn it."""

import os
import re
from contextlib import suppress

import psutil

from diag import machine

# The rank, the number of ranks, and the number on this machine. srun's exist only inside a job step.
_VARIABLES = (
    ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"),
)


def rank_and_world() -> tuple[int, int] | None:
    if names := _launchers_variables():
        rank, world = (int(os.environ[name]) for name in names[:2])
        return (rank, world) if world > 1 else None
    return None


def ranks_on_this_machine() -> int:
    counts = (re.match(r"\d+", os.environ.get(names[2], "")) for names in _VARIABLES)  # srun writes 4(x2),3
    return max(next((int(count[0]) for count in counts if count), 1), 1)


def usable_cores() -> float:
    """By affinity and by the container's quota, shared with the other ranks on this machine."""
    cores, ranks = machine.allowed_cores(), ranks_on_this_machine()
    sharing = ranks if ranks > 1 and _launchers_cores() in (cores, None) else 1
    return min(len(cores) / sharing, machine.cpu_quota() / ranks)


def _launchers_variables() -> tuple[str, ...] | None:
    return next((names for names in _VARIABLES if all(os.environ.get(n, "").isdecimal() for n in names[:2])), None)


def _launchers_cores() -> set[int] | None:
    """Ranks that have their launcher's cores all have the same ones. Otherwise each was bound to its own."""
    names = _launchers_variables()
    with suppress(psutil.Error, AttributeError):  # macOS has no affinity
        for ancestor in psutil.Process().parents():
            if not (names and _has_variable(ancestor, names[0])):
                return set(ancestor.cpu_affinity() or ())
    return None


def _has_variable(process: psutil.Process, name: str) -> bool:
    with suppress(psutil.AccessDenied):  # a scheduler's daemon, which is the launcher
        return name in process.environ()
    return False
