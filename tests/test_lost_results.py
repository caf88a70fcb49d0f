"""Ordinary use that must neither lose a result nor give a wrong one: archives, folders, settings, logs and repros."""

import json
import os
import shutil
import tarfile
import zipfile
from pathlib import Path

import pytest

import diag
from diag.trace import jsonstream
from tests.support.handmade import Trace, gpu_bound, host_bound, steady
from tests.support.running import TINY, cli, cli_json, write

SAVED_RUN = Path(__file__).with_name("saved") / "format-1/sweep/cells/b2"


@pytest.mark.parametrize("names", [("模型甲", "模型乙"), ("x" * 70 + "a", "x" * 70 + "b"), ("Run", "run")])
def test_traces_with_like_names_each_get_a_perfetto_file(names):
    Path("traces").mkdir()
    for name, trace in zip(names, (host_bound(), gpu_bound()), strict=True):
        trace.write(Path("traces", f"{name}.json"))
    cli("view", "--perfetto", "traces")
    assert len({file.name.lower() for file in Path("diag-runs").glob("*-perfetto/*")}) == 2


@pytest.mark.parametrize(("form", "inside"), [("zip", "."), ("zip", "artifact/my run"), ("gztar", "run")])
def test_a_packed_run_folder_is_the_saved_run(form, inside):
    shutil.copytree(SAVED_RUN, Path("tree", inside))
    packed, plain = shutil.make_archive("artifact", form, "tree"), diag.analyze(SAVED_RUN)
    assert [(run.name, run.timing, run.step) for run in diag.analyze(packed).runs] == [
        (run.name, run.timing, run.step) for run in plain.runs
    ]
    assert [(each.speedup, each.verdict) for each in diag.compare(SAVED_RUN, packed).comparisons] == [(1, "same")] * 2


def test_an_archive_of_several_runs_is_refused_by_their_names():
    for name in ("before", "after"):
        shutil.copytree(SAVED_RUN, Path("tree", name))
    assert "2 saved runs (after, before)" in cli("analyze", shutil.make_archive("both", "zip", "tree"), status=2).stderr


def test_a_rank_behind_a_link_or_in_an_archive_is_read_once():
    for rank, folder in enumerate(("job/0", "job/1", "elsewhere", "packed")):
        Path(folder).mkdir(parents=True)
        steady(distributedInfo={"rank": rank, "world_size": 4}).write(Path(folder, "trace.json"))
    os.symlink(Path("elsewhere").absolute(), "job/2"), os.symlink("..", "job/0/up"), os.symlink("1", "job/latest")
    shutil.make_archive("job/3.json", "zip", "packed")
    with tarfile.open("job/all.tar.gz", "w:gz") as everything, zipfile.ZipFile("job/data.zip", "w") as other:
        everything.add("job/1"), other.writestr("labels.txt", "cat")
    assert [run.name for run in diag.analyze("job").runs] == ["rank 0", "rank 1", "rank 2", "rank 3"]


@pytest.mark.parametrize(
    ("table", "encoding", "cause"),
    [
        ("tool.diag", "utf-16", "Save it as UTF-8"),
        ("tool.diag", "utf-16-le", "Save it as UTF-8"),
        ("tool.Diag", "utf-8", "not from [tool.Diag]"),
        ("tools.diag", "utf-8", "not from [tools.diag]"),
        ("tool.torch-diag", "utf-8", "not from [tool.torch-diag]"),
        ("diag", "utf-8", "not from [diag]"),
    ],
)
def test_settings_that_would_be_ignored_are_an_error(table, encoding, cause):
    Path("pyproject.toml").write_text(f'[{table}]\nfail-on = ["host-bound"]\n', encoding=encoding)
    assert cause in cli("analyze", host_bound().write(Path("t.json")), status=2).stderr


@pytest.mark.parametrize("text", ['name = "diagrams, café"', '[project.scripts]\ndiag = "my.diag:main"'])
def test_a_project_file_with_no_settings_of_ours_is_left_alone(text):
    Path("pyproject.toml").write_text(text, encoding="latin-1")
    assert "host-bound" in cli("analyze", host_bound().write(Path("t.json"))).stdout


@pytest.mark.parametrize("name", ["::error::x", "##[error]x", "##vso[task.complete]"])
def test_a_name_is_no_command_to_a_ci_runner(name, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    trace = host_bound(name=name).write(Path(f"{name}.json"))
    as_text, as_json = cli("analyze", trace), cli("analyze", "--json", trace)
    log = "".join(done.stdout + done.stderr for done in (as_text, as_json, cli("analyze", f"x\n{name}", status=2)))
    commands = [line.strip() for line in log.splitlines() if line.strip().startswith("::") or "##[" in line]
    assert ([line[:10] for line in commands], "##vso[" in log) == (["::warning "] * 2, False)
    assert json.loads(as_json.stdout)["runs"][0]["kernels"][0]["name"] == name


def test_a_devices_name_stays_text_in_a_repro():
    trace = Trace(deviceProperties=[{"id": 0, "name": "<img src=x> [a](http://b)"}])
    shapes = {"Input Dims": [[8, 8], [8, 8]], "Input type": ["float", "float"]}
    for step in range(3):
        trace.step(step, step * 100, 100).host("aten::mm", step * 100, 9, **shapes).kernel(
            step * 100 + 1, step * 100 + 9, 50
        )
    diag.analyze(trace.write(Path("t.json")), out="run")
    cli("repro", "run", "--operator", "mm", "--out", "repro")
    assert "&lt;img src=x&gt; \\[a\\](http:\u200b//b)" in Path("repro/report.md").read_text()


@pytest.mark.parametrize("filling", ["x", '"'])
def test_a_long_string_in_the_header_is_scanned_in_linear_time(filling, monkeypatch):
    scanned, tokens = [], jsonstream._TOKEN

    class Counting:
        def finditer(self, buffer, position):
            scanned.append(len(buffer) - position)
            return tokens.finditer(buffer, position)

    monkeypatch.setattr(jsonstream, "_TOKEN", Counting())
    trace = host_bound(note=filling * 5 * 2**20).write(Path("t.json"))
    assert diag.analyze(trace).runs[0].traced.steps == 6
    assert sum(scanned) < 4 * trace.stat().st_size


@pytest.mark.slow
def test_a_repro_is_refused_once_the_code_that_ran_has_changed():
    write("layers.py", TINY), write("model.py", "from layers import inputs, model")
    assert cli_json("profile", "model.py", "--rounds", 2, "--out", "run")["runs"][0]["status"] == "ok"
    for file in map(Path, ("model.py", "layers.py")):
        before = file.read_text()
        file.write_text(before + "\n# edited\n")
        assert f"{file} has changed since this run" in cli("repro", "run", "--out", "repro", status=2).stderr
        file.write_text(before)
    cli("repro", "run", "--out", "repro")
