"""What a release saved must open in every later one. tests/saved has what each release saved: never edit it."""

import csv
import json
import shutil
from pathlib import Path

import pytest

import diag
from diag import store
from diag.export.spreadsheet import append_cells
from tests.support.handmade import only

SAVED = Path(__file__).with_name("saved")
each_release = pytest.mark.parametrize(
    "saved", sorted(sweep.parent for sweep in SAVED.glob("*/sweep")), ids=lambda path: path.name
)


def holds(new, old):
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


@pytest.mark.parametrize("file", sorted(SAVED.rglob("results.json")), ids=lambda path: str(path.relative_to(SAVED)))
def test_results_open_whole(file):
    old = json.loads(file.read_text())
    del old["schema_version"]
    assert holds(json.loads(store.document(diag.load(file.parent))), old)


@each_release
def test_raw_evidence_is_diagnosed_again(saved):
    before, again = diag.load(saved / "sweep/cells/b2"), diag.analyze(saved / "sweep/cells/b2", out="again")
    assert [run.timing for run in again.runs] == [run.timing for run in before.runs]
    assert only(again.runs[1], "graph-break").source == "return x.relu() if x.sum() > 0 else x"
    assert again.runs[0].lines[0].name == "/example/model.py:18"


@each_release
def test_another_choice_of_step_drops_the_timings(saved):
    assert [run.timing for run in diag.analyze(saved / "sweep/cells/b2", window="all").runs] == [None, None]


@each_release
def test_a_csv_file_takes_more_rows(saved):
    file, results = Path(shutil.copy(saved / "sweep.csv", ".")), diag.load(saved / "sweep")
    append_cells(file, results, list(zip(results.sweep.cells, results.runs, strict=True)))
    rows = list(csv.DictReader(file.read_text().splitlines()))
    assert rows[2:] == rows[:2]


@pytest.mark.parametrize("folder", sorted(SAVED.glob("*/run")), ids=lambda path: path.parent.name)
def test_a_recorded_script_is_diagnosed_again(folder):
    (before,), (again,) = diag.load(folder).runs, diag.analyze(folder, out="again").runs
    assert (again.timing, again.step) == (before.timing, before.step)
    assert only(again, "slow-line").source == "time.sleep(0.02)"
