"""Showing a run in TensorBoard or Perfetto."""

import errno
import importlib.util
import os
import re
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from diag import store
from diag.api.existing import analyze
from diag.api.saving import NewFolder
from diag.errors import DiagError
from diag.export.log_folder import ROOT_VARIABLE
from diag.export.perfetto import write_annotated
from diag.export.profiler_plugin import write_for_tensorboard
from diag.processes import python_module, stop_tree

_START_S = 120
_ADDRESS = re.compile(r"TensorBoard \S+ at (http://\S+/)")


@dataclass
class Server:
    address: str
    process: "subprocess.Popen[bytes]"

    def wait(self) -> None:
        with suppress(KeyboardInterrupt):
            raise DiagError(f"TensorBoard stopped by itself, with status {self.process.wait()}.")


def write_perfetto(run: Path) -> list[Path]:
    is_saved = store.is_results_file(run / store.RESULTS)
    results = store.load_results(run) if is_saved else analyze(run, out=NewFolder(run.name.partition(".")[0]))
    if not (folder := run if is_saved else results.folder and Path(results.folder)):
        raise DiagError(results.notes[-1])
    # A trace that has just been read has more details than its run keeps.
    is_fresh = not (is_saved or store.is_run_folder(run) or store.is_results_file(run))
    traces = [
        Path(each.source) if is_fresh and each.source else store.trace_of(results, each, folder)
        for each in results.runs
    ]
    names = store.distinct_slugs(each.name for each in results.runs)
    files = [
        write_annotated(trace, each, _place_for_copies(folder, trace) / f"{name}.json.gz")
        for trace, each, name in zip(traces, results.runs, names, strict=True)
        if trace
    ]
    if not files:
        lost = (store.why_trace_is_lost(results, each, folder) for each in results.runs)
        raise DiagError(f"{run} has no trace to annotate. {next(filter(None, lost), '')}".strip())
    return files


def _place_for_copies(folder: Path, trace: Path) -> Path:
    """A full copy of the user's own file may hold private details, so it stays out of a folder that gets sent."""
    whole = folder.resolve()
    return folder / "perfetto" if trace.resolve().is_relative_to(whole) else whole.with_name(f"{whole.name}-perfetto")


@contextmanager
def tensorboard(run: Path, port: int = 0) -> Iterator[Server]:
    if not importlib.util.find_spec("tensorboard"):
        raise DiagError("diag view needs TensorBoard: pip install tensorboard torch-tb-profiler")
    if not run.exists():
        raise DiagError(f"{run} does not exist.")
    _check_port(port)
    with tempfile.TemporaryDirectory(prefix="diag-view-") as scratch:
        logdir = Path(scratch)
        if run.is_file() or store.is_run_folder(run):
            is_saved = store.is_results_file(run / store.RESULTS)
            write_for_tensorboard(
                run if run.is_dir() else run.parent, store.load_results(run) if is_saved else analyze(run), logdir
            )
        with _serving(run.parent if store.is_results_file(run) else run, logdir, port) as server:
            yield server


def _check_port(port: int) -> None:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", port))
        except OSError as error:
            why = "is in use" if error.errno == errno.EADDRINUSE else f"cannot be used ({error.strerror})"
            raise DiagError(f"Port {port} {why}. Choose another --port, or leave it out.") from None


@contextmanager
def _serving(run: Path, logdir: Path, port: int) -> Iterator[Server]:
    log = logdir / "tensorboard.log"
    command = [
        *python_module("diag.export.tensorboard_tab"),
        f"--logdir={logdir.resolve()}",
        "--host=127.0.0.1",
        f"--port={port}",
    ]
    with log.open("wb") as output:
        process = subprocess.Popen(
            [*command, "--load_fast=false"],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,
            env=os.environ | {ROOT_VARIABLE: str(run.absolute())},
        )
    try:
        deadline = time.monotonic() + _START_S
        while not (address := _ADDRESS.search(log.read_text(errors="replace"))):
            if process.poll() is not None or time.monotonic() > deadline:
                last_words = log.read_text(errors="replace").strip().rpartition("\n")[2]
                raise DiagError(f"TensorBoard did not start: {last_words}")
            time.sleep(0.1)
        yield Server(address[1].replace("localhost", "127.0.0.1"), process)
    finally:
        stop_tree(process)
        assert process.stdin
        process.stdin.close()
