"""Starts the user's script under diag, and waits for it."""

import json
import os
import signal
import subprocess
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from diag.processes import python_module
from diag.recording.simulator.environment import simulator_environment

_PASSED_ON = ("SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU")
_GRACE_S = 30  # for an interrupted script to save what it has


def run_to_its_end(
    target: str, arguments: Sequence[str], settings: dict[str, Any], to_stderr: bool
) -> tuple[int, bool]:
    """Its exit status, and whether it was interrupted."""
    lifeline, held = os.pipe()
    passed = (lifeline,) if os.name == "posix" else ()
    settings = settings | {"lifeline": next(iter(passed), None)}
    command = [*python_module("diag.recording.script.main"), json.dumps(settings), target, *arguments]
    environment = None
    if settings["simulate"]:
        ranks_here = os.environ.get("LOCAL_WORLD_SIZE", "")
        at_least = int(ranks_here) if ranks_here.isdecimal() else 1
        environment = os.environ | simulator_environment(settings["simulate"], at_least)
    script = subprocess.Popen(command, stdout=2 if to_stderr else None, env=environment, pass_fds=passed)
    try:
        with _passing_signals_to(script) as received:
            status, interrupted = _wait_for(script)
        return status, interrupted or signal.SIGTERM in received
    finally:
        os.close(lifeline)
        os.close(held)


@contextmanager
def _passing_signals_to(script: "subprocess.Popen[bytes]") -> Iterator[list[int]]:
    """A scheduler's warning must reach the script's own handler as it came. The script decides when to end."""
    received: list[int] = []

    def pass_on(number: int, frame: object) -> None:
        received.append(number)
        script.send_signal(number)

    numbers = [getattr(signal, name) for name in _PASSED_ON if hasattr(signal, name)]
    may_handle = threading.current_thread() is threading.main_thread()
    before = {n: signal.signal(n, pass_on) for n in numbers if may_handle and signal.getsignal(n) != signal.SIG_IGN}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _wait_for(script: "subprocess.Popen[bytes]") -> tuple[int, bool]:
    try:
        return script.wait(), False
    except KeyboardInterrupt:
        try:
            with suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
                with suppress(subprocess.TimeoutExpired):
                    script.wait(1)  # a terminal's Ctrl-C has reached it already
                script.send_signal(signal.SIGINT)
                script.wait(_GRACE_S)
        finally:
            script.kill()
        return script.wait(), True
