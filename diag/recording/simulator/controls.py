"""The simulated GPU's own controls, from inside a process that runs on it."""

import ctypes
import os
from functools import cache

LOOP_STOPPED = "the simulated GPU stopped a loop"  # begins the error that native/memory.cpp raises


@cache
def _library() -> ctypes.PyDLL | None:
    process = ctypes.PyDLL(None) if os.name == "posix" else None
    return process if hasattr(process, "diag_simulator_mark_progress") else None


def mark_progress() -> None:
    """A step has ended, so the program is not stuck in a loop on values that never change."""
    if library := _library():
        library.diag_simulator_mark_progress()


def has_outgrown() -> bool:
    """Whether a real GPU of this model would have run out of memory by now."""
    library = _library()
    return bool(library and library.diag_simulator_outgrown())
