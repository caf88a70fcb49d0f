"""What a release saved must open in every later one. tests/saved has a real sweep for each format: never edit them."""

import csv
import json
import shutil
from pathlib import Path

import pytest

import diag
from diag import store
from diag.export.spreadsheet import append_cells
from tests.support.handmade import only

pytestmark = pytest.mark.parametrize("saved", sorted(Path(__file__).with_name("saved").iterdir()), ids=lambda p: p.name)


def holds(new, old):
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


@pytest.mark.parametrize("folder", ["sweep", "sweep/cells/b2"])
def test_results_open_whole(saved, folder):
    old = json.loads((saved / folder / "results.json").read_text())
    del old["schema_version"]
    assert holds(json.loads(store.document(diag.load(saved / folder))), old)


def test_raw_evidence_is_diagnosed_again(saved):
    before, again = diag.load(saved / "sweep/cells/b2"), diag.analyze(saved / "sweep/cells/b2", out="again")
    assert [run.timing for run in again.runs] == [run.timing for run in before.runs]
    assert only(again.runs[1], "graph-break").source == "return x.relu() if x.sum() > 0 else x"
    assert again.runs[0].lines[0].name == "/example/model.py:18"


def test_another_choice_of_step_drops_the_timings(saved):
    assert [run.timing for run in diag.analyze(saved / "sweep/cells/b2", window="all").runs] == [None, None]


def test_a_csv_file_takes_more_rows(saved):
    file, results = Path(shutil.copy(saved / "sweep.csv", ".")), diag.load(saved / "sweep")
    append_cells(file, results, list(zip(results.sweep.cells, results.runs, strict=True)))
    rows = list(csv.DictReader(file.read_text().splitlines()))
    assert rows[2:] == rows[:2]
