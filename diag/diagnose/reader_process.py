"""Reads one trace in a process of its own.

multiprocessing would import the caller's main module again, or fork a process that holds CUDA.
"""

import pickle
import subprocess
import sys
from pathlib import Path

from diag.diagnose.trace_file import ReadOptions, diagnose_file
from diag.errors import DiagError
from diag.processes import describe_exit, python_module
from diag.rules.timeline.straggler_rank import RankWait


class ReaderProcesses:
    def __init__(self) -> None:
        self._children: list[subprocess.Popen[bytes]] = []
        self._closed = False

    def __enter__(self) -> "ReaderProcesses":
        return self

    def __exit__(self, *error: object) -> None:
        self._closed = True
        for child in self._children:
            child.kill()

    def diagnose(self, path: Path, options: ReadOptions) -> list[RankWait] | str:
        """The file's runs, or why there are none."""
        if self._closed:
            return "Interrupted."
        pipe = subprocess.PIPE
        child = subprocess.Popen(python_module(__name__), stdin=pipe, stdout=pipe, stderr=pipe)
        self._children.append(child)
        output, errors = child.communicate(pickle.dumps((path, options)))
        if child.returncode:
            last_words = errors.decode(errors="replace").strip().rpartition("\n")[2]
            return f"The reader of {path} {describe_exit(child.returncode)}. {last_words}".strip()
        return pickle.loads(output)


def main() -> None:
    outcome: list[RankWait] | str
    try:
        outcome = diagnose_file(*pickle.load(sys.stdin.buffer))
    except DiagError as error:
        outcome = str(error)
    pickle.dump(outcome, sys.stdout.buffer)
