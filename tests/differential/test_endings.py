"""The same promise, for scripts that diag cannot follow to the end, and for those that are sent a signal."""

import os
import signal

import psutil
import pytest

from tests.differential.harness import run_both

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("pool_threads", "several threads"),
        ("thread_takes_over", "several threads"),
        ("optimizer_in_backward", "inside the backward pass"),
        ("daemon_thread", "The loop ended after 28"),
        ("own_profiler", "a profiler of its own"),
        ("python_tracers", "a debugger or a coverage tool"),
        ("exit_handlers", "exited with status 7"),
        ("abrupt_exit", "exited with status 5"),
        ("uncaught_error", "exited with status 1"),
        ("raising_handler", ""),
        ("frees_models", ""),
    ],
)
def test_the_steps_are_timed_and_the_report_says_what_happened(name, said):
    run = run_both(name)
    assert run.timing.median_us > 0
    assert said in " ".join([run.error or "", *run.warnings])


def to_the_process(process, number):
    process.send_signal(number)


def to_its_group(process, number):
    """As a terminal and torchrun do."""
    os.killpg(process.pid, number)


def to_each_process(process, number):
    """As Slurm and systemd do."""
    for each in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]:
        each.send_signal(number)


def to_each_with_the_word_diag(process, number):
    """As `pkill -f` does."""
    for each in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]:
        if each.pid == process.pid or any("import diag" in word for word in each.cmdline()):
            each.send_signal(number)


@pytest.mark.parametrize(
    ("send", "number"),
    [
        (to_its_group, signal.SIGINT),
        (to_the_process, signal.SIGINT),
        (to_each_process, signal.SIGTERM),
        (to_each_with_the_word_diag, signal.SIGUSR1),
    ],
)
def test_each_signal_arrives_once_and_the_script_decides_when_to_end(send, number):
    run = run_both("saves_on_a_signal", when_ready=lambda process: send(process, number))
    assert (run.status, run.traced.steps) == ("ok", 2)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_script_dies_of_a_signal_as_it_would_have(number):
    def once_it_sleeps(process):
        psutil.wait_procs([psutil.Process(process.pid)], timeout=0.5)
        to_its_group(process, number)

    assert run_both("handles_no_signal", when_ready=once_it_sleeps).timing.median_us > 0
