"""What a process says of itself when its steps have stopped."""

import ast
import threading
from contextlib import suppress

import torch

from diag.job_evidence import Snapshot
from diag.recording import locations
from diag.recording.observers.collectives import has_unfinished_work, process_groups
from diag.recording.observers.other_threads import Stack, stacks_now
from diag.results import ThreadStack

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
            snapshot.groups = process_groups()
        if may_ask_device and torch.cuda.is_initialized():
            snapshot.waits_for_device = has_unfinished_work()
    return snapshot


def _is_diags_own(stack: Stack) -> bool:
    return not stack or locations.is_diags(stack[-1][0].co_filename)


def _spins(stack: Stack) -> bool:
    code, line = stack[0]
    nodes = locations.syntax_at(locations.locate([(code.co_filename, line or 0)]))
    return bool(nodes) and all(isinstance(node, _DOES_NOTHING) for node in nodes)
