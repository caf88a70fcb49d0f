"""Detaches CUPTI after the last trace, where that is safe. docs/real-gpus.md has the reasons and their sources."""

import os
import threading
import time
from pathlib import Path
from typing import Any

import torch

from diag.recording import locations
from diag.recording.hooks import kineto
from diag.recording.instruments import accelerator
from diag.recording.observers.graph_captures import is_before_cuda_12_6
from diag.recording.observers.other_threads import stacks_now

_VARIABLE = "TEARDOWN_CUPTI"
_COMPILE_POOL = "_inductor/compile_worker"  # its thread only reads a pipe
_LONGEST_WAIT_S, _CALL_EVERY_S = 5.0, 0.002


def is_detached_by_kineto() -> bool:
    return os.environ.get(_VARIABLE) == "1"


def why_not_detach(serves: bool) -> str | None:
    """Kineto finalises CUPTI as the next CUDA call returns, on whichever thread, and takes no lock for it."""
    if _VARIABLE in os.environ:
        return f"{_VARIABLE} is set"
    if serves:
        return "a server's threads may call CUDA while they are detached"
    if torch.version.hip or is_before_cuda_12_6():
        return "detaching them is safe only from CUDA 12.6 on"
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return "NCCL's threads may call CUDA while they are detached"
    others = (stack for thread, stack in stacks_now().items() if thread != threading.get_ident())
    files = {code.co_filename for stack in others for code, _ in stack}
    if any(locations.is_users(file) or (locations.is_torch(file) and _COMPILE_POOL not in file) for file in files):
        return "another thread may call CUDA while they are detached"
    return None


def stop_and_detach(device: torch.device) -> Any:
    """In place of kineto.stop(), since Kineto detaches only as a session ends. The program never sees the variable."""
    before = _threads()
    os.putenv(_VARIABLE, "1")
    try:
        trace = kineto.stop()
        kinetos, deadline = _threads() - before, time.monotonic() + _LONGEST_WAIT_S
        while kinetos & _threads() and time.monotonic() < deadline:  # it would hang the exit if no call came
            accelerator.synchronize(device)
            time.sleep(_CALL_EVERY_S)
    finally:
        os.unsetenv(_VARIABLE)
    return trace


def _threads() -> set[str]:
    return {task.name for task in Path("/proc/self/task").glob("*")}
