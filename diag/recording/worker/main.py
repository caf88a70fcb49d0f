"""A worker process: reads stage names, runs them, and answers each with its evidence so far."""

import faulthandler
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec
import psutil

from diag.recording.imported_code import ImportedCode
from diag.recording.options import Job
from diag.recording.protocol import JOB_FILE, REPLY_FILE, REPLY_MARK, Reply, Stage
from diag.store import as_json


def main() -> None:
    """With arguments (a folder of files to exchange, and stages) it runs unattended, as under nsys."""
    faulthandler.enable()
    if len(sys.argv) > 1:
        exchange, stages = Path(sys.argv[1]), sys.argv[2:]
        with (exchange / REPLY_FILE).open("wb") as file:
            _serve(msgspec.json.decode((exchange / JOB_FILE).read_bytes(), type=Job), iter(stages), file)
        return
    # The user's prints and reads must not reach the pipes.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    threading.Thread(target=_die_with_parent, args=(os.getppid(),), daemon=True).start()
    _serve(msgspec.json.decode(requests.readline(), type=Job), (line.decode().strip() for line in requests), replies)


def _serve(job: Job, stages: Iterator[str], replies: BinaryIO) -> None:
    imported_code = ImportedCode(job.target, Path(job.folder))

    def answer(reply: Reply) -> None:
        sys.stdout.flush()
        replies.write(REPLY_MARK + as_json(reply) + b"\n")
        replies.flush()

    try:
        from diag.recording.worker.explain import explain_failure
        from diag.recording.worker.stages import BackendRun
    except ImportError as error:
        answer(Reply(failure="bad-input", message=f"diag needs a working PyTorch to run models: {error}"))
        return
    run = BackendRun(job)
    answer(Reply(evidence=run.evidence))
    for stage in (Stage[name] for name in stages):
        try:
            run.perform(stage)
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            imported_code.save()
            failure, message = explain_failure(run, stage, error)
            answer(Reply(evidence=run.evidence, failure=failure, message=message))
            return
        if stage in (Stage.LOAD, Stage.FINISH):
            imported_code.save()
        answer(Reply(evidence=run.evidence))


def _die_with_parent(parent: int) -> None:
    """A parent that is killed outright cannot stop its workers."""
    while psutil.pid_exists(parent) and os.getppid() == parent:
        time.sleep(1)
    if hasattr(os, "killpg"):
        os.killpg(0, signal.SIGKILL)
    os._exit(1)
