"""Servers, launchers and long jobs end under diag as they do without it, and diag finds their steps."""

import pytest

import diag
from tests.differential.harness import SCRIPTS, run_both
from tests.support.handmade import codes, only
from tests.support.running import marked_line

pytestmark = pytest.mark.slow


def is_traced(run):
    return (run.error, run.traced.steps >= 5, bool(run.lines)) == (None, True, True)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_the_model_runs_in_a_child(method):
    assert is_traced(run_both("model_in_child", method))
    assert [run.whole_run.steps for run in diag.load("run").runs] == [40]


def test_programs_get_their_own_environment_and_the_users_sitecustomize():
    assert is_traced(run_both("starts_programs", beside={"sitecustomize.py": "import sys\nsys.customised = True"}))
    assert len(diag.load("run").runs) == 1


def test_a_shell_starts_the_script():
    assert is_traced(run_both("checkpoints", launcher=("sh", "-c", '"$@"; echo status $?', "sh")))


def test_a_spawned_loaders_worker_is_left_alone():
    assert is_traced(run_both("loader_in_spawned_workers"))
    assert len(diag.load("run").runs) == 1


@pytest.mark.parametrize("options", [(), ("--step", "handle")], ids=["found", "named"])
def test_coroutines_that_overlap_fail_and_are_cancelled(options):
    run = run_both("async_server", options=options)
    assert is_traced(run)
    assert (run.requests.marked_by, run.requests.most_at_once) == ("one call of handle()", 3)
    assert 87 <= run.requests.count <= 90, "those in progress as diag finds the handler may be missed"


def test_a_thread_for_each_request():
    run = run_both("threaded_server")
    assert is_traced(run)
    assert run.requests.marked_by == "one call of Handler.do_GET()"
    assert 197 <= run.requests.count <= 200


def test_an_engine_that_waits_on_a_queue():
    run = run_both("queue_server")
    assert is_traced(run)
    assert (run.requests.count, run.requests.marked_by) == (60, "one turn of the loop that waits at queue_server.py:17")
    assert run.time_us() < 5000 and run.requests.utilisation < 0.5, "requests come 10 ms apart"


def test_a_job_that_is_traced_again_when_it_slows_down():
    run = run_both("slows_down", options=("--watch",))
    found, fault = only(run, "slowdown"), marked_line(SCRIPTS / "slows_down.py")
    assert (found.line, "In a trace from step" in found.message) == (fault, True)
    assert run.whole_run.later_traces[-1].lines[0].line == fault


def test_a_job_that_stands_still_and_goes_on_is_not_interrupted_and_did_not_hang():
    run = run_both("stands_still", options=("--hang-after", "1"))
    assert "hang" not in codes(run)
    assert any("stands_still.py:10. It was no hang" in note for note in run.notes)
