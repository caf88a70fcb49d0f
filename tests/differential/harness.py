"""Runs a script under Python and under `diag run`, in the same folder, and collects all that each left."""

import os
import re
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import diag
from tests.support.running import DIAG

SCRIPTS = Path(__file__).with_name("scripts")
_NEWS = re.compile(
    r"diag: (The report .*, and the job goes on|hang.* The stacks are in).*\n"
)  # diag's own process says it


@dataclass
class Outcome:
    stdout: str
    stderr: str
    files: dict[str, bytes]
    status: int


def run_both(name, *arguments, when_ready=None, beside=None, options=(), launcher=()):
    """Asserts that the two agree, and returns diag's run. `when_ready` gets the process once it has printed a line."""
    shutil.copytree(SCRIPTS, "code")
    for file, text in (beside or {}).items():
        Path("code", file).write_text(text)
    script = (str(Path("code", f"{name}.py").absolute()), *arguments)
    command = (*launcher, sys.executable, *script)
    plain = _outcome(command, when_ready)
    diag_run = [*DIAG, "run", "--out", str(Path("run").absolute()), *options]
    watched = _outcome([*diag_run, "--", *command] if launcher else [*diag_run, *script], when_ready)
    results = diag.load("run")

    report = watched.stdout[len(plain.stdout) :]
    assert plain.stdout or plain.files or plain.stderr
    assert _NEWS.sub("", watched.stderr) == plain.stderr
    assert watched.stdout[: len(plain.stdout)] == plain.stdout
    assert _unwrapped(report).startswith(_unwrapped(str(results).partition("\n")[0]))
    assert watched.files == plain.files
    assert results.script_status == plain.status
    assert watched.status == {1: 3}.get(plain.status, 128 - plain.status if plain.status < 0 else plain.status)
    return results.runs[0]


def _unwrapped(report):
    """The script runs in another folder, where its path is longer and the lines break elsewhere."""
    return "".join(report.split()).replace(f"{Path.cwd()}/", "")


def _outcome(command, when_ready):
    folder, pipe = Path("work"), subprocess.PIPE
    folder.mkdir()
    environment = os.environ | {"PYTHONHASHSEED": "0", "PYTHONDONTWRITEBYTECODE": "1"}
    with subprocess.Popen(
        command, cwd=folder, env=environment, stdin=pipe, stdout=pipe, stderr=pipe, bufsize=0, preexec_fn=_as_a_job
    ) as process:
        first = process.stdout.readline() if when_ready else b""
        if when_ready:
            when_ready(process)
        try:
            stdout, stderr = process.communicate(b"typed in", timeout=60)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    files = {str(file): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
    shutil.rmtree(folder)
    return Outcome((first + stdout).decode(), stderr.decode(), files, process.returncode)


def _as_a_job():
    """A test run that was started in the background ignores Ctrl-C, and its children inherit that."""
    os.setsid()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
