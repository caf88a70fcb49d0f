"""Builds and runs an `nsys profile` command."""

import os
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from diag.errors import DiagError, suggest
from diag.nsys_tool import Nsys
from diag.processes import stop_tree

REPORT = "capture.nsys-rep"
EXPORT = "capture.sqlite"
_REPORT_S = 600


def profile_command(nsys: Nsys, folder: Path, capture_range: str | None, extra: Sequence[str]) -> list[str]:
    """Everything before the program. The user's flags replace ours, and ours are left out where nsys lacks them."""
    known, theirs = nsys.profile_flags, set()
    for flag in (argument.partition("=")[0] for argument in extra if argument.startswith("-")):
        if flag not in known:
            hint = suggest(flag, [*known, "--backends"]).partition("Choose")[0] or "See nsys profile --help."
            raise DiagError(f"Neither diag nor this nsys has an option {flag}. {hint}")
        theirs.add(known[flag])
    if "--output" in theirs:
        raise DiagError("diag sets nsys's output file itself. Choose the run folder with --out.")
    ours = {
        "--trace": "cuda,nvtx",
        "--cuda-graph-trace": "node",
        "--sample": "none",
        "--cpuctxsw": "none",
        "--discard-environment": "true",
        "--force-overwrite": "true",
        "--output": str(folder / REPORT).replace("%", "%%"),
    }
    if capture_range:
        # By default nsys kills the program at the range's end, and only registered strings can trigger it.
        ours |= {"--capture-range": "nvtx", "--nvtx-capture": capture_range, "--capture-range-end": "stop"}
        ours["--env-var"] = "NSYS_NVTX_PROFILER_REGISTER_ONLY=0"
    flags = [f"{flag}={value}" for flag, value in ours.items() if flag in known and flag not in theirs]
    return [nsys.path, "profile", *flags, *extra]


def run_under_nsys(
    command: list[str], environment: dict[str, str], output: IO[bytes] | int, timeout_s: float | None
) -> int:
    """The program's exit status, which nsys passes on."""
    process = subprocess.Popen(command, env=environment, stdout=output, stderr=output, start_new_session=True)
    try:
        return process.wait(timeout_s)
    except KeyboardInterrupt:
        # As a terminal would: nsys stops the program and then writes its report. A second Ctrl-C gives up on that.
        with suppress(subprocess.TimeoutExpired, ProcessLookupError):
            os.killpg(process.pid, signal.SIGINT)
            process.wait(_REPORT_S)
        raise
    finally:
        if process.poll() is None:
            stop_tree(process)
