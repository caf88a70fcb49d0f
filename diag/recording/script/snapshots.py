"""What a process says of itself when its steps have stopped."""

import ast
import re
import threading
from contextlib import suppress
from pathlib import Path

import torch

from diag.job_evidence import Snapshot
from diag.privacy import redact
from diag.recording import locations
from diag.recording.observers.collectives import has_unfinished_work, process_groups
from diag.recording.observers.other_threads import Stack, stack_of, stacks_now, users_path
from diag.results import ThreadStack

_NETWORK = ("/socket.py", "/ssl.py", "/http/client.py")
_DOES_NOTHING = (ast.While, ast.Pass, ast.Continue, ast.Name, ast.Constant, ast.Attribute, ast.UnaryOp)


def take_snapshot(stepping: set[int], may_ask_device: bool) -> Snapshot:
    """`stepping` are the threads that run steps."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    stacks = {thread: stack for thread, stack in stacks_now().items() if not _is_diags_own(stack)}
    snapshot = Snapshot(
        network_wakes=sum(_network_wakes(each, stacks.get(each, [])) for each in stepping),
        spins=any(_spins(stacks[each]) for each in stepping & set(stacks)),
    )
    for thread, stack in stacks.items():
        frames = [
            locations.as_frame(code.co_filename, line or 0, locations.function_name(code)) for code, line in stack
        ]
        frames = [frame for frame in frames if not locations.is_diags(frame.file)]
        name = redact(names.get(thread, "a thread that Python did not start"))
        snapshot.threads.append(ThreadStack(name=name, runs_steps=thread in stepping, frames=frames))
    snapshot.sources = locations.sources_of(frame for thread in snapshot.threads for frame in thread.frames)
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        with suppress(RuntimeError, AttributeError):
            snapshot.groups = process_groups()
        if may_ask_device and torch.cuda.is_initialized():
            snapshot.waits_for_device = has_unfinished_work()
    return snapshot


def is_in_loop_of(step_at: locations.Frames, thread: int) -> bool:
    """Whether the thread is still inside a loop of the user's around that step, and is not asking them for input."""
    now = list(users_path(stack_of(thread)))
    called = (node.func for node in locations.syntax_at(locations.locate(now)) if isinstance(node, ast.Call))
    if any(getattr(function, "id", "") == "input" for function in called):
        return False
    for (file, line), then in zip(now, step_at, strict=False):
        if file == then[0] and any(then[1] in loop and line in loop for loop in locations.loops_in(file)):
            return True
        if (file, line) != then:
            return False
    return len(now) >= len(step_at)  # a library's loop runs at that line


def _network_wakes(thread: int, stack: Stack) -> int:
    """A transfer uses little CPU time, and the counters of bytes leave sockets out. But its thread keeps waking."""
    if stack and stack[0][0].co_filename.endswith(_NETWORK):
        native = next((each.native_id for each in threading.enumerate() if each.ident == thread), None)
        with suppress(OSError, IndexError):
            return int(
                re.findall(r"\nvoluntary_ctxt_switches:\s*(\d+)", Path(f"/proc/self/task/{native}/status").read_text())[
                    0
                ]
            )
    return 0


def _is_diags_own(stack: Stack) -> bool:
    return not stack or locations.is_diags(stack[-1][0].co_filename)


def _spins(stack: Stack) -> bool:
    code, line = stack[0]
    nodes = locations.syntax_at(locations.locate([(code.co_filename, line or 0)]))
    return bool(nodes) and all(isinstance(node, _DOES_NOTHING) for node in nodes)
