"""Showing a run in TensorBoard or Perfetto."""

import importlib.util
import re
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from diag import store
from diag.api.existing import analyze
from diag.errors import DiagError
from diag.export.trace_copies import write_annotated, write_for_tensorboard
from diag.processes import python_module, stop_tree
from diag.report.publish import publish
from diag.results import Results

_START_S = 120
_ADDRESS = re.compile(r"TensorBoard \S+ at (http://\S+/)")


@dataclass
class Server:
    address: str
    process: "subprocess.Popen[bytes]"

    def wait(self) -> None:
        with suppress(KeyboardInterrupt):
            raise DiagError(f"TensorBoard stopped by itself, with status {self.process.wait()}.")


def _open(run: Path) -> tuple[Path, Results]:
    if (run / store.RESULTS).exists():
        return run, store.load_results(run)
    results = analyze(run)
    folder = store.new_folder(None, run.name.partition(".")[0])
    return folder, publish(results, folder)


def write_perfetto(run: Path) -> list[Path]:
    folder, results = _open(run)
    files = [write_annotated(folder, each) for each in results.runs if each.trace]
    if not files:
        raise DiagError(f"{run} has no trace to annotate.")
    return files


@contextmanager
def tensorboard(run: Path, port: int = 0) -> Iterator[Server]:
    if not importlib.util.find_spec("tensorboard"):
        raise DiagError("diag view needs TensorBoard: pip install tensorboard torch-tb-profiler")
    folder, results = _open(run)
    logdir = write_for_tensorboard(folder, results)
    log = logdir / "tensorboard.log"
    command = [
        *python_module("diag.export.tensorboard_tab"),
        f"--logdir={logdir.resolve()}",
        "--host=127.0.0.1",
        f"--port={port}",
    ]
    with log.open("wb") as output:
        process = subprocess.Popen(
            [*command, "--load_fast=false"], stdin=subprocess.PIPE, stdout=output, stderr=output, start_new_session=True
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
