"""Never harming the job; files as people have them; settings, accepted findings, CI and repros."""

import json
import os
import resource
import signal
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import psutil
import pytest

import diag
from diag.testing import assert_no_findings
from tests.support.handmade import codes, gpu_bound, host_bound
from tests.support.running import DIAG, TINY, cli, cli_json, wait_until, write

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
    assert (process.returncode, Path("run/capture.nsys-rep").exists()) == (130, True)


def test_archives_and_standard_input():
    trace = host_bound().write(Path("t.json"))
    with zipfile.ZipFile("a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("../../outside.json", trace.read_text())
        archive.writestr("config.json", "{}")
    with tarfile.open("a.tar.xz", "w:xz") as archive:
        archive.add(trace)
    for file in ("a.zip", "a.tar.xz"):
        assert [codes(run) for run in diag.analyze(file).runs] == [["host-bound"]]
    assert cli_json("analyze", "-", input=trace.read_text())["runs"][0]["bound"] == "host"


def test_a_log_folder_may_hold_other_things():
    gpu_bound().write(Path("lora_rank8.json"))
    for name in ("config.json", "results.json"):
        Path(name).write_text(json.dumps({"accuracy": 1}))
    for _ in range(2):
        assert [(run["name"], run["rank"]) for run in cli_json("analyze", ".")["runs"]] == [("lora_rank8", None)]


def test_a_git_lfs_pointer_is_named():
    Path("t.json").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    assert "git lfs pull" in cli("analyze", "t.json", status=2).stderr


def test_settings_are_defaults_and_an_accepted_finding_trips_no_gate():
    trace = host_bound().write(Path("t.json"))
    write("pyproject.toml", '[tool.diag]\nfail-on = ["host-bound"]\n')
    cli("analyze", trace, status=1)
    cli("analyze", trace, "--fail-on", "launch-bound", status=0)
    write("pyproject.toml", '[tool.diag]\nfail-on = ["host-bound"]\nignore = ["host-bound"]\n')
    assert "1 accepted finding" in cli("analyze", trace, status=0).stdout
    write("pyproject.toml", "[tool.diag]\nfail_on = []\n")
    assert "fail-on" in cli("analyze", trace, status=2).stderr


@pytest.mark.slow
def test_a_comment_accepts_the_finding_on_its_line():
    code = TINY + "def get_model():\n    return lambda x: x + 1 if x.sum() > 0 else -x  # diag: ignore[graph-break]\n"
    (run,) = diag.check(write("m.py", code), fail_on="graph-break").runs
    assert "graph-break" in [finding.code for finding in run.accepted]


def test_the_api_and_the_pytest_helper_fail_with_the_findings_text():
    trace = host_bound().write(Path("t.json"))
    with pytest.raises(diag.GateError, match="host-bound in t: The GPU waits"):
        diag.analyze(trace, fail_on=["host-bound"])
    with pytest.raises(AssertionError, match="not checked for graph-break"):
        assert_no_findings(diag.analyze(trace), "graph-break")
    assert_no_findings(diag.analyze(gpu_bound().write(trace)))


def test_github_gets_annotations_and_a_summary():
    environment = os.environ | {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": "summary.md"}
    done = cli("analyze", host_bound().write(Path("a,b.json")), env=environment)
    assert "::warning title=host-bound (a%2Cb)::The GPU waits for the host for 96%25" in done.stderr
    assert "host-bound" in Path("summary.md").read_text()


@pytest.mark.slow
def test_a_repro_runs_without_diag():
    diag.profile(write("tiny.py", TINY), backends="eager,compile:eager", rounds=2, device="cpu", out="run")
    for out, more, expected in (("whole", (), "compile:eager: "), ("one", ("--operator", "addmm"), "aten::addmm: ")):
        cli("repro", "run", "--out", out, *more)
        assert "diag" not in Path(out, "repro.py").read_text()
        assert expected in subprocess.check_output([sys.executable, f"{out}/repro.py"], text=True)
    assert not Path("one/model.py").exists()
