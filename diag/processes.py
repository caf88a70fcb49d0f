"""Starting diag's own child processes, and saying how a child ended."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

_PACKAGE_PARENT = str(Path(__file__).resolve().parent.parent)


def python_module(module: str) -> list[str]:
    """A command that calls the module's main(), with this same diag.

    Unlike `python -m`, it keeps the working directory off the path, where a user's files could shadow ours.
    """
    code = (
        "import sys; sys.path[:] = [p for p in sys.path if p]; "
        f"sys.path.insert(0, {_PACKAGE_PARENT!r}); import diag; del sys.path[0]; "
        f"from {module} import main; main()"
    )
    return [sys.executable, "-c", code]


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    try:
        name = signal.Signals(-status).name
    except ValueError:
        name = f"signal {-status}"
    return f"was killed by {name}" + (", as happens when the machine runs out of memory" if name == "SIGKILL" else "")


def kill_descendants(pid: int, and_itself: bool = False) -> None:
    import psutil

    with suppress(psutil.Error):
        parent = psutil.Process(pid)
        for process in [parent] * and_itself + parent.children(recursive=True):
            with suppress(psutil.Error):
                process.kill()


def stop_tree(process: "subprocess.Popen[bytes]") -> None:
    """Kill a child that leads its own session, with all that it started."""
    kill_descendants(process.pid)
    with suppress(OSError, AttributeError):  # for the children of a leader that has already died
        os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.wait()
