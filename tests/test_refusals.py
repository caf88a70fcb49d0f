"""Settings, inputs and outputs as people really have them: each works, or gets an error that names the cause."""

import json
import os
import resource
import shutil
import subprocess
import threading
from pathlib import Path

import pytest

import diag
from diag.recording.locations import source_text
from diag.results import Finding, Run
from diag.rules.accepting import accept_in
from tests.support.handmade import host_bound
from tests.support.running import DIAG, TINY, cli, cli_json, write


@pytest.fixture
def trace():
    return host_bound().write(Path("t.json"))


def settings(text):
    write("pyproject.toml", f"[tool.diag]\n{text}\n")


def test_an_ignore_comment_counts_however_far_along_its_line():
    source = source_text(str(write("long.py", f"x = {'1 + ' * 80}1  # diag: ignore[host-sync]\n")), 1)
    assert (len(source) < 250, accept_in(Run(name="a", findings=[Finding(code="host-sync", source=source)]))) == (
        True,
        1,
    )


def test_ignore_takes_a_list_with_commas(trace):
    settings('ignore = "tf32-off, host-bound"')
    assert [finding["code"] for finding in cli_json("analyze", trace)["runs"][0]["accepted"]] == ["host-bound"]


@pytest.mark.parametrize(
    ("setting", "flags", "steps"),
    [
        ('step = "other"', ["--steps", "3"], 3),
        ("steps = 3", ["--window", "all"], 1),
        ('window = "all"', ["--steps", "2"], 2),
    ],
)
def test_a_flag_overrules_a_setting_for_another_choice_of_steps(trace, setting, flags, steps):
    settings(setting)
    assert cli_json("analyze", trace, *flags)["runs"][0]["traced"]["steps"] == steps
    assert cli_json("compare", trace, trace, *flags)["runs"][0]["traced"]["steps"] == steps


def test_several_sizes_are_for_sweeps_alone():
    settings('batch-size = [1, 8]\ndtype = ["float32", "bfloat16"]')
    assert "absent.py does not exist" in cli("profile", "absent.py", status=2).stderr


@pytest.mark.parametrize("setting", ["json = 1", "steps = 0", 'window = "most"', 'fail-on = "nothing"', 'ignore = "x"'])
def test_a_bad_setting_names_its_file_and_key(trace, setting):
    settings(setting)
    assert f"pyproject.toml: the setting '{setting.split()[0]}'" in cli("analyze", trace, status=2).stderr


@pytest.mark.parametrize(
    "more", ["", 'dependencies = ["diag==0.1"]', 'dependencies = [\n"diag==0.1",\n]', 'readme = "It uses diag."']
)
def test_another_projects_latin_1_settings_are_none_of_our_business(trace, more):
    Path("pyproject.toml").write_bytes(f'[project]\ndescription = "diagrams, café"\n{more}\n'.encode("latin-1"))
    assert cli_json("analyze", trace)["runs"][0]["status"] == "ok"


@pytest.mark.parametrize(
    "text",
    ["tool.diag.steps = 2", "[tool]\ndiag.steps = 2", "tool = { diag = { steps = 2 } }", '["tool"."diag"]\nsteps=2'],
)
def test_settings_count_in_each_of_tomls_spellings(trace, text):
    write("pyproject.toml", text)
    assert cli_json("analyze", trace)["runs"][0]["traced"]["steps"] == 2


def test_an_error_about_a_value_names_the_settings_only_if_it_came_from_them(trace):
    settings("memory-budget = 1e300")
    assert "pyproject.toml: the setting 'memory-budget' is wrong" in cli("analyze", trace, status=2).stderr
    assert cli("analyze", trace, "--memory-budget=1e301", status=2).stderr.startswith("diag: --memory-budget must")


def test_zipped_ranks_and_a_pipe_are_read(trace):
    Path("ranks").mkdir()
    for rank in range(2):
        shutil.make_archive(f"ranks/rank{rank}.json", "zip", ".", shutil.copy(trace, f"rank{rank}.json"))
    assert [run.name for run in diag.analyze("ranks").runs] == ["rank 0", "rank 1"]
    assert Path(cli("view", "ranks/rank0.json.zip", "--perfetto").stdout.split()[-1]).is_file()
    os.mkfifo("pipe")
    threading.Thread(target=Path("pipe").write_bytes, args=(trace.read_bytes(),), daemon=True).start()
    assert diag.analyze("pipe").runs[0].step == diag.analyze(trace).runs[0].step


@pytest.mark.parametrize("flags", ["", "--json"])
@pytest.mark.parametrize(("redirection", "cause"), [(">/dev/full", "No space left"), (">&-", "Bad file descriptor")])
def test_output_that_cannot_be_written_is_an_error_and_the_run_is_kept(trace, flags, redirection, cause):
    command = ["bash", "-c", f'"$@" analyze t.json --out run {flags} {redirection}', "-", *DIAG]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n"), cause in done.stderr) == (2, 1, True), done.stderr
    assert diag.load("run").runs[0].bound == "host"


@pytest.mark.parametrize(
    ("words", "limit"),
    [
        ("analyze t.json", 20_000),
        pytest.param("profile tiny.py --rounds 2", 900, marks=pytest.mark.slow),
        pytest.param("profile tiny.py --rounds 2", 150_000, marks=pytest.mark.slow),
    ],
)
def test_after_a_full_disk_the_same_command_works(trace, words, limit):
    write("tiny.py", TINY)

    def with_small_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

    full = subprocess.run(
        [*DIAG, *words.split(), "--out", "run"], capture_output=True, text=True, preexec_fn=with_small_files
    )
    said = " ".join((full.stdout + full.stderr).split())
    assert (full.returncode in (2, 3), "File too large" in said or "is full" in said) == (True, True), said
    assert "Traceback" not in said and "FileNotFoundError" not in said
    cli(*words.split(), "--out", "run")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("analyze t.json --memory-budget inf", "--memory-budget must be"),
        ("analyze t.json --memory-budget nan", "--memory-budget must be"),
        ("profile tiny.py --timeout inf", "timeout must be above zero and below"),
        ("profile tiny.py --timeout 1e300", "timeout must be above zero and below"),
        ("analyze /dev/zero", "it is a device"),
        ("compare t.json /dev/zero", "it is a device"),
    ],
)
def test_endless_values_and_files_are_refused(trace, words, message):
    write("tiny.py", TINY)
    assert message in cli(*words.split(), status=2).stderr


@pytest.mark.parametrize("position", [0, -1])
def test_deep_arguments_are_read_wherever_the_event_lies(position):
    trace = host_bound()
    trace.events[position]["args"]["deep"] = json.loads("[" * 500 + "]" * 500)
    assert trace.run().step == host_bound().run().step
