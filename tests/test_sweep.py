"""`diag sweep` on real workers."""

import csv
import os
import resource
import signal
import subprocess
from pathlib import Path

import pytest

import diag
from tests.support.running import DIAG, cli, cli_json, wait_until, write

pytestmark = pytest.mark.slow
MODEL = """
import os, pathlib, time, torch
model = torch.nn.Linear(16, 16)
def get_inputs(batch_size):
    with open("loads", "a") as log:
        print(batch_size, file=log)
    if batch_size == 2:
        raise MemoryError
    while batch_size == 4 and not os.path.exists("go on"):
        time.sleep(0.1)
    return torch.ones(batch_size, 16)
"""


def test_a_sweep_survives_a_failed_cell_and_resumes_after_an_interruption():
    write("model.py", MODEL)
    words = ["sweep", "model.py", "--backends=eager,eager", "--batch-size=1,2,4", "--rounds=2", "--csv=rows.csv"]
    process = subprocess.Popen([*DIAG, *words], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    wait_until(lambda: Path("loads").exists() and "4" in Path("loads").read_text())
    (live,) = Path("diag-runs").iterdir()
    assert "is running" in cli(*words, "--out", live, status=2).stderr
    process.send_signal(signal.SIGTERM)
    report, progress = process.communicate()
    assert (process.returncode, "again to resume" in report, " left): " in progress) == (130, True, True)

    Path("go on").touch(), Path("loads").unlink()
    table = cli(*words, status=3).stdout
    assert Path("loads").read_text().split() == ["4", "4"]
    rows = list(csv.DictReader(Path("rows.csv").read_text().splitlines()))
    statuses = [("1", "ok")] * 2 + [("2", "failed")] * 2 + [("4", "ok")] * 2
    assert [(row["batch_size"], row["status"]) for row in rows] == statuses
    assert float(rows[1]["speedup"]) == pytest.approx(float(rows[0]["step_us"]) / float(rows[1]["step_us"]), abs=0.01)
    assert "Out of memory" in rows[2]["error"]
    assert "Speed-up is the baseline's time divided by the backend's" in table

    (folder,) = Path("diag-runs").iterdir()
    assert len(diag.load(folder).sweep.cells) == 6
    assert "| batch | backend |" in (folder / "report.md").read_text()
    assert "Step time against batch size" in (folder / "report.html").read_text()


def test_a_foreign_csv_file_is_refused_before_any_work():
    write("model.py", MODEL), write("rows.csv", "a,b\n1,2\n")
    assert "The file is unchanged" in cli("sweep", "model.py", "--csv", "rows.csv", status=2).stderr
    assert not Path("loads").exists()


def test_rows_that_cannot_be_written_fail_the_command_and_are_appended_by_the_next():
    write("model.py", MODEL + "if not os.path.exists('loads'): os.mkdir('rows.csv')\n")
    words = ("sweep", "model.py", "--batch-size=1", "--rounds=2", "--csv=rows.csv")
    assert "No rows were appended" in cli(*words, status=2).stderr
    Path("rows.csv").rmdir()
    cli(*words)
    assert (len(Path("rows.csv").read_text().splitlines()), Path("loads").read_text()) == (2, "1\n")


SPLIT = "from layers import model, get_inputs"
TWO_CELLS = ("sweep", "model.py", "--batch-size=1,4", "--rounds=2")


def start_until_the_second_cell(*words):
    write("layers.py", MODEL), write("model.py", SPLIT)
    process = subprocess.Popen([*DIAG, *TWO_CELLS, *words], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    wait_until(lambda: Path("loads").exists() and "4" in Path("loads").read_text())
    process.terminate(), process.wait()
    Path("go on").touch(), Path("loads").unlink()


def batch_sizes_in(file):
    return [row["batch_size"] for row in csv.DictReader(Path(file).read_text().splitlines())]


def test_a_resumed_sweep_gives_another_csv_file_every_cell():
    start_until_the_second_cell("--csv=first.csv")
    cli(*TWO_CELLS, "--csv=second.csv")
    assert (Path("loads").read_text().split(), batch_sizes_in("second.csv")) == (["4"], ["1", "4"])


def test_a_sweep_is_not_resumed_once_a_module_that_it_imports_has_changed():
    start_until_the_second_cell()
    (old,) = Path("diag-runs").iterdir()
    write("layers.py", MODEL.replace("Linear(16, 16)", "Linear(16, 64)"))
    assert "layers.py changed" in cli(*TWO_CELLS, "--out", old, status=2).stderr
    assert "so diag did not resume it" in cli_json(*TWO_CELLS)["notes"][0]
    assert Path("loads").read_text().split() == ["1", "4"]


def test_a_sweep_stops_where_an_installed_package_changes_under_it(monkeypatch):
    write("site-packages/library.py", "")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([os.environ["PYTHONPATH"], "site-packages"]))
    upgrade = "if os.path.exists('loads'): open('site-packages/library.py', 'w').write('VERSION = 2')\nimport library\n"
    write("model.py", MODEL + upgrade), Path("go on").touch()
    assert "library.py changed while the sweep ran" in cli(*TWO_CELLS, "--csv=rows.csv", "--out=sweep", status=2).stderr
    assert (batch_sizes_in("rows.csv"), len(diag.load("sweep").sweep.cells)) == (["1"], 1)


def test_a_module_that_the_target_generates_is_no_change_of_code():
    generate = "import importlib\nopen('made.py', 'w').write('X = 1')\nimportlib.invalidate_caches()\nimport made\n"
    write("model.py", MODEL + generate), Path("go on").touch()
    assert len(cli_json(*TWO_CELLS)["sweep"]["cells"]) == 2


def test_a_cell_that_a_full_disk_failed_gets_its_good_row_next_time():
    write("model.py", MODEL)
    words = ("sweep", "model.py", "--batch-size=1", "--rounds=2", "--csv=rows.csv")
    cli(*words, status=2, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)))
    cli(*words)
    assert [row["status"] for row in csv.DictReader(Path("rows.csv").read_text().splitlines())] == ["ok"]


def test_a_folder_of_the_users_among_the_cells_is_untouched():
    write("model.py", MODEL), write("out/cells/b1/notes.txt", "mine")
    assert "does not belong to this sweep" in cli(*TWO_CELLS, "--out=out", status=2).stderr
    assert [str(path) for path in sorted(Path("out").rglob("*"))] == [
        "out/cells",
        "out/cells/b1",
        "out/cells/b1/notes.txt",
    ]
