"""Starts the user's script under diag, and waits for it."""

import json
import os
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from diag.processes import python_module
from diag.recording.simulator.environment import simulator_environment

_GRACE_S = 30  # for an interrupted script to save what it has


def run_to_its_end(
    target: str, arguments: Sequence[str], settings: dict[str, Any], to_stderr: bool
) -> tuple[int, bool]:
    """Its exit status, and whether it was interrupted."""
    command = [*python_module("diag.recording.script.main"), json.dumps(settings), target, *arguments]
    environment = None
    if settings["simulate"]:
        ranks_here = os.environ.get("LOCAL_WORLD_SIZE", "")
        at_least = int(ranks_here) if ranks_here.isdecimal() else 1
        environment = os.environ | simulator_environment(settings["simulate"], at_least)
    return _wait_for(subprocess.Popen(command, stdout=2 if to_stderr else None, env=environment))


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
