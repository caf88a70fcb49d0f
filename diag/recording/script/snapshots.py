"""What a process says of itself when its steps have stopped. Nothing here waits for a device or another rank."""

import ast
import json
import threading
from contextlib import suppress
from typing import Any

import torch

from diag.job_evidence import Collectives, Snapshot
from diag.recording import locations
from diag.recording.observers.other_threads import Stack, stacks_now
from diag.results import ThreadStack

_DUMPS = ("_dump_nccl_trace_json", "_dump_fr_trace_json")  # the Flight Recorder of NCCL, and that of gloo
_DOES_NOTHING = (ast.While, ast.Pass, ast.Continue, ast.Name, ast.Constant, ast.Attribute, ast.UnaryOp)


def take_snapshot(stepping: set[int], is_in_step: bool, may_ask_device: bool) -> Snapshot:
    """`stepping` are the threads that run steps."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    stacks = {thread: stack for thread, stack in stacks_now().items() if not _is_diags_own(stack)}
    snapshot = Snapshot(is_in_step=is_in_step, spins=any(_spins(stacks[each]) for each in stepping & set(stacks)))
    for thread, stack in stacks.items():
        frames = [
            locations.as_frame(code.co_filename, line or 0, locations.function_name(code)) for code, line in stack
        ]
        frames = [frame for frame in frames if not locations.is_diags(frame.file)]
        name = names.get(thread, "a thread that Python did not start")
        snapshot.threads.append(ThreadStack(name=name, runs_steps=thread in stepping, frames=frames))
    snapshot.sources = locations.sources_of(frame for thread in snapshot.threads for frame in thread.frames)
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        with suppress(RuntimeError, AttributeError):
            snapshot.groups = _groups()
        if may_ask_device and torch.cuda.is_initialized():
            snapshot.waits_for_device = _has_unfinished_work()
    return snapshot


def _is_diags_own(stack: Stack) -> bool:
    return not stack or locations.is_diags(stack[-1][0].co_filename)


def _spins(stack: Stack) -> bool:
    code, line = stack[0]
    nodes = locations.syntax_at(locations.locate([(code.co_filename, line or 0)]))
    return bool(nodes) and all(isinstance(node, _DOES_NOTHING) for node in nodes)


def _groups() -> dict[str, Collectives]:
    c10d, unfinished, found = torch.distributed.distributed_c10d, _unfinished_collectives(), {}
    for group, name in dict(c10d._world.pg_names).items():
        with suppress(RuntimeError):  # not every backend counts
            ranks, begun = c10d.get_process_group_ranks(group), group._get_sequence_number_for_group()
            found[name] = Collectives(ranks=ranks, begun=begun, unfinished=unfinished.get(name))
    return found


def _unfinished_collectives() -> dict[str, str]:
    """The oldest of each group."""
    entries: list[dict[str, Any]] = []
    for name in _DUMPS:
        with suppress(RuntimeError, AttributeError, ValueError):
            entries += json.loads(getattr(torch._C._distributed_c10d, name)(True, False)).get("entries", [])
    waiting = (entry for entry in reversed(entries) if not entry.get("retired") and entry.get("state") != "completed")
    return {entry["process_group"][0]: entry["profiling_name"].rpartition(":")[2] for entry in waiting}


def _has_unfinished_work() -> bool:
    """Only of devices that are in use, since asking another would make a context on it."""
    with suppress(RuntimeError):
        used = (n for n in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(n))
        return any(not torch.cuda.default_stream(n).query() for n in used)
    return False
