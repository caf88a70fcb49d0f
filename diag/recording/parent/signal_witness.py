"""Tells a signal that was sent to diag alone from one that reached the script too.

A terminal, `timeout`, torchrun and Slurm signal every process of a job, and the receiver cannot see that they did.
So an idle process stands beside the script. What reached that one reached the script, and is not passed on again.
"""

import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

from diag.processes import kill_descendants, python_module

_NAMES = ("INT", "TERM", "HUP", "QUIT", "USR1", "USR2", "ALRM", "XCPU", "PWR")
SIGNALS = [
    *(getattr(signal, f"SIG{name}") for name in _NAMES if hasattr(signal, f"SIG{name}")),
    *range(getattr(signal, "SIGRTMIN", 1), getattr(signal, "SIGRTMAX", 0) + 1),
]
SAME_SENDING_S = 0.25  # a sender may go through a job's processes one by one


class Witness:
    def __init__(self, script_command: Sequence[str]) -> None:
        # With the script's words in its command line and none of diag's, `pkill -f` finds both or neither.
        *python, code = python_module(__name__)
        self._process = subprocess.Popen(
            [*python, "exec(input())", *script_command], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        )
        self._ask(f"{code}\nready 0")

    def watch_over(self, script: int) -> None:
        """If diag is killed outright, the witness ends the script and its workers."""
        self._ask(f"script {script}")

    def saw(self, number: int, at_s: float) -> bool:
        time.sleep(max(at_s + SAME_SENDING_S - time.monotonic(), 0))
        age_s = self._ask(f"age {number}")
        return bool(age_s) and time.monotonic() - float(age_s) > at_s - SAME_SENDING_S

    def dismiss(self) -> None:
        with self._process:
            self._process.kill()

    def _ask(self, question: str) -> bytes:
        assert self._process.stdin and self._process.stdout
        with suppress(OSError):
            self._process.stdin.write(f"{question}\n".encode())
        return self._process.stdout.readline().strip()


def main() -> None:
    seen_at_s: dict[int, float] = {}
    for number in SIGNALS:
        signal.signal(number, lambda number, frame: seen_at_s.update({number: time.monotonic()}))
    script = 0
    with suppress(OSError):
        for line in sys.stdin:
            question, value = line.split()
            script = int(value) if question == "script" else script
            has_seen = question == "age" and int(value) in seen_at_s
            print(time.monotonic() - seen_at_s[int(value)] if has_seen else "", flush=True)
    if script:
        kill_descendants(script, and_itself=True)
