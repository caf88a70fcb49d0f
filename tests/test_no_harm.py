"""Never harming the job, and never losing a result."""

import os
import resource
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import diag
from diag.export import spreadsheet
from diag.recording.plan import claim_evidence_folder
from diag.results import Cell, Run
from tests.support.running import DIAG, TINY, wait_until, write

LOOP = """
import signal, subprocess, sys, time, torch
signal.signal(signal.SIGTERM, lambda *_: (print("checkpointed", flush=True), sys.exit(0)))
model = torch.nn.Linear(4, 4)
for step in range(40):
    model(torch.randn(2, 4))
print("trained", flush=True)
if sys.argv[1:]:
    subprocess.Popen(["sleep", "300"], stdout=subprocess.DEVNULL)
    print("waiting", flush=True)
    time.sleep(300)
"""


def with_a_full_disk(*arguments):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (900, 900))

    return subprocess.run([*DIAG, *arguments], capture_output=True, text=True, preexec_fn=limit)


@pytest.mark.slow
def test_a_failed_write_does_not_reach_the_script():
    done = with_a_full_disk("run", write("loop.py", LOOP))
    assert "trained" in done.stdout
    assert ("stopped measuring" in done.stderr, "Traceback" in done.stderr) == (True, False)


@pytest.mark.slow
def test_a_full_disk_does_not_lose_the_timings():
    done = with_a_full_disk("profile", write("tiny.py", TINY), "--rounds", "2")
    assert ("eager takes" in done.stdout, done.returncode) == (True, 2), done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_reaches_the_script_as_it_came(number):
    with subprocess.Popen([*DIAG, "run", write("loop.py", LOOP), "wait"], stdout=subprocess.PIPE, text=True) as process:
        assert [process.stdout.readline(), process.stdout.readline()] == ["trained\n", "waiting\n"]
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(number)
        assert ("checkpointed" in process.stdout.read()) == (number == signal.SIGTERM)
    if number == signal.SIGTERM:
        children[-1].kill()
    wait_until(lambda: not any(c.is_running() and c.status() != psutil.STATUS_ZOMBIE for c in children), 20)


@pytest.mark.slow
def test_ctrl_c_lets_nsys_write_its_report(nsys):
    program = "import nvtx, time; nvtx.push_range('a'); nvtx.pop_range(); open('began', 'w'); time.sleep(200)"
    command = [*DIAG, "nsys", "--out", "run", "--", sys.executable, "-c", program]
    # A test run that was started in the background ignores Ctrl-C, and its children inherit that.
    with subprocess.Popen(command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process:
        wait_until(Path("began").exists)
        process.send_signal(signal.SIGINT)
    assert (process.returncode, Path("run/capture.sqlite").exists()) == (130, True)


@pytest.mark.slow
def test_a_killed_run_says_later_that_it_was_cut_short():
    with subprocess.Popen(
        [*DIAG, "run", "--out", "run", write("loop.py", LOOP), "wait"], stdout=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        process.kill()
    results = diag.analyze("run")
    assert (results.runs[0].time_us() > 0, "cut short" in results.warnings[0]) == (True, True)


def test_writers_of_one_csv_file_lose_no_row():
    def append(size):
        cell = Cell(batch_size=size, seq_len=None, dtype=None, backend="eager", status="ok")
        spreadsheet.append_cells(Path("rows.csv"), diag.Results(runs=[]), [(cell, Run(name="eager"))])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(append, range(1, 65)))
    assert len(Path("rows.csv").read_text().splitlines()) == 65


@pytest.mark.parametrize("job_variable", ["TORCHELASTIC_RUN_ID", "SLURM_JOB_ID"])
def test_a_jobs_ranks_share_a_folder_after_an_earlier_partial_job(job_variable, monkeypatch):
    def claim(job, rank):
        for name, value in {job_variable: job, "RANK": rank, "WORLD_SIZE": 3}.items():
            monkeypatch.setenv(name, str(value))
        return claim_evidence_folder(None, "train.py")[0]

    partial = claim(1, 0)
    assert len({claim(2, rank) for rank in (2, 0, 1)} - {partial}) == 1
    assert [folder.name for folder in partial.glob("runs/*")] == ["rank-0"]


def test_ranks_with_no_word_of_their_job_do_not_join_a_partial_one():
    claim = "from diag.recording.plan import claim_evidence_folder as claim; print(claim(None, 'train.py')[0])"

    def start(rank):
        environment = os.environ | {"RANK": str(rank), "WORLD_SIZE": "2"}
        return subprocess.Popen([sys.executable, "-c", claim], env=environment, stdout=subprocess.PIPE, text=True)

    partial = start(0).communicate()[0]
    os.utime(partial.strip(), (0, 0))
    assert len({rank.communicate()[0] for rank in [start(1), start(0)]} - {partial}) == 1
    assert len(list(Path(partial.strip()).glob("runs/*"))) == 1


@pytest.mark.slow
def test_looking_at_the_stack_does_not_disturb_code_that_keeps_guards_in_locals(monkeypatch):
    import torch

    from diag.evidence import Evidence
    from diag.recording.observers import stack_samples
    from diag.recording.observers.host import HostWatch
    from diag.recording.recorder import Recorder

    monkeypatch.setattr(stack_samples, "_LOOK_EVERY_S", 0.0002)
    recorder = Recorder(Evidence(name="run"))
    watch, values = HostWatch(recorder, [], torch.device("cpu")), torch.randn(30, 30)
    with stack_samples.sampling_stacks(recorder, watch):
        while len(watch.log.samples) < 100:
            assert str(values).startswith("tensor(")
