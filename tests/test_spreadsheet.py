"""Appending to a sweep's CSV file, and what a grid of cells says together."""

import csv
import io
import os
from pathlib import Path

import pytest

from diag import DiagError
from diag.analysis.comparison.curves import curves_and_crossings
from diag.diagnose.across_runs import new_results
from diag.export.spreadsheet import COLUMNS, append_cells
from diag.report.terminal import show
from diag.results import Cell, HostThread, MemoryGrowth, Results, Run, Step, Sweep, Timing

FILE = Path("sweep.csv")


def append(target="model.py", **details):
    cell = Cell(batch_size=8, seq_len=None, dtype=None, backend="eager", status="ok", step_us=1234.5, **details)
    append_cells(FILE, new_results("sweep", target, []), [(cell, Run(name="eager"))])


def resave(encoding="utf-8", delimiter=",", newline="\n", columns=COLUMNS, decimal=".", last_newline=True):
    text, rows = io.StringIO(), list(csv.DictReader(FILE.read_text().splitlines()))
    writer = csv.DictWriter(text, columns, delimiter=delimiter, lineterminator=newline, extrasaction="ignore")
    writer.writeheader()
    writer.writerows(row | {key: row[key].replace(".", decimal) for key in ("step_us", "speedup")} for row in rows)
    FILE.write_bytes((text.getvalue() if last_newline else text.getvalue().rstrip("\r\n")).encode(encoding))


@pytest.mark.parametrize(
    "saved",
    [
        {},
        {"encoding": "utf-8-sig", "newline": "\r\n"},
        {"delimiter": ";", "decimal": ",", "encoding": "cp1252"},
        {"delimiter": "\t", "encoding": "utf-16"},
        {"columns": ("my notes", *reversed(COLUMNS))},
        {"last_newline": False},
    ],
    ids=str,
)
def test_rows_are_appended_in_the_files_own_dialect(saved):
    append("modèle.py", speedup=1.0)
    resave(**saved)
    before = FILE.read_bytes()
    append(speedup=1.5)
    lines = FILE.read_bytes().decode(saved.get("encoding", "utf-8")).splitlines()
    rows = list(csv.DictReader(lines, delimiter=saved.get("delimiter", ",")))
    assert FILE.read_bytes().startswith(before)
    assert [row["target"] for row in rows] == ["modèle.py", "model.py"]
    assert rows[1]["step_us"] == f"1234{saved.get('decimal', '.')}500"


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda: resave(columns=COLUMNS[1:]), "lacks created"),
        (lambda: FILE.write_text("name,age\nAda,36\n"), "header of a diag sweep"),
        (lambda: FILE.write_bytes(b"PK\x03\x04\0\0"), "not a text file"),
        (lambda: FILE.write_text(FILE.read_text() + '"open'), "never closed"),
    ],
)
def test_a_file_that_cannot_take_rows_is_refused_untouched(spoil, cause):
    append()
    spoil()
    before = FILE.read_bytes()
    with pytest.raises(DiagError, match=cause):
        append()
    assert FILE.read_bytes() == before


@pytest.mark.parametrize("text", ["=1+1", "+x", "-x", "@SUM(A1)", "\t=1"])
def test_formulas_stay_text(text):
    append(text, error=text)
    (row,) = csv.DictReader(FILE.read_text().splitlines())
    assert row["target"] == row["error"] == f"'{text.strip()}"


def test_the_host_floor_the_turning_point_and_the_crossing():
    cells = []
    for backend, host_us, per_sample_us in (("eager", 5400, 300), ("plugin", 1000, 400)):
        for size in (1, 8, 32):
            us = max(host_us, per_sample_us * size)
            step = Step(wall_us=us, host_thread=HostThread(python_us=host_us, waiting_us=us - host_us))
            run = Run(name=backend, on_gpu=True, step=step, bound="host" if us == host_us else "kernel")
            run.timing = Timing(median_us=us, ci_us=(us, us), rounds_us=[us] * 6)
            cells.append((Cell(batch_size=size, seq_len=None, dtype=None, backend=backend, status="ok"), run))
    curves, (crossing,) = curves_and_crossings(cells)
    assert [(curve.floor_us, curve.kernel_bound_from) for curve in curves] == [(5400, 32), (1000, 8)]
    assert (crossing.between, crossing.faster_before, crossing.faster_after) == ((8, 32), "plugin", "eager")


@pytest.mark.parametrize("bound", ["kernel", "unknown"])
def test_a_flat_line_on_a_cpu_is_not_kernel_bound(bound):
    cells = [
        (
            Cell(batch_size=size, seq_len=None, dtype=None, backend="eager", status="ok"),
            Run(name="eager", bound=bound, timing=Timing(median_us=us, ci_us=(us, us))),
        )
        for size, us in ((1, 1000), (2, 1010), (8, 1100), (64, 5000))
    ]
    (curve,), _ = curves_and_crossings(cells)
    assert (curve.floor_us, curve.kernel_bound_from) == (990, 64)


def test_a_narrow_terminal_keeps_a_problems_code_whole(capsys):
    shape = {"batch_size": 128, "seq_len": 2048, "dtype": "bfloat16", "backend": "sdpa+reduce-overhead"}
    cell = Cell(**shape, status="ok", step_us=1234, peak_memory_bytes=10**9, problem="cudagraph-pending-backward")
    show(Results(runs=[], sweep=Sweep(cells=[cell])), verbose=False)
    text = capsys.readouterr().out
    assert "cudagraph-pending-backward" in text
    assert max(map(len, text.splitlines())) <= 80


def sweep_cell(backend, batch_size, rounds_us=(100.0,) * 6, **details):
    timing = Timing(median_us=rounds_us[0], ci_us=(0, 0), rounds_us=list(rounds_us))
    cell = Cell(batch_size=batch_size, seq_len=None, dtype=None, backend=backend, status="ok")
    return cell, Run(name=backend, timing=timing, **details)


def test_backends_do_not_cross_on_a_cell_whose_own_verdict_is_unclear():
    usual, disturbed = [100.0] * 16 + [300.0] * 4, [130.0] * 4 + [90.0] * 2 + [130.0] * 14
    cells = [sweep_cell("a", 1), sweep_cell("b", 1, [50.0] * 6), sweep_cell("a", 8, usual)]
    assert len(curves_and_crossings([*cells, sweep_cell("b", 8, [1.3 * us for us in usual])])[1]) == 1
    assert curves_and_crossings([*cells, sweep_cell("b", 8, disturbed)])[1] == []


@pytest.mark.parametrize(
    ("largest", "said"),
    [(57, "about 57 is the largest that fits"), (55_259, "roughly 60,000 would fit, which is a guess")],
)
def test_the_largest_batch_is_a_guess_far_beyond_those_that_ran(largest, said):
    growth = MemoryGrowth(
        backend="a", seq_len=None, dtype=None, fixed_bytes=1, bytes_per_sample=1, largest_batch=largest
    )
    results = new_results("sweep", "m.py", [])
    results.sweep = Sweep(cells=[sweep_cell("a", 4)[0]], memory=[growth])
    assert said in " ".join(str(results).split())


@pytest.mark.parametrize("delimiter", [",", "\t", ";"])
@pytest.mark.parametrize(("saved", "written"), [("8,571", "1234,500"), ("8.571", "1234.500"), ("1,234.5", "1234.500")])
def test_the_decimal_mark_is_found_in_any_column(delimiter, saved, written):
    with FILE.open("w", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS, delimiter=delimiter)
        writer.writeheader(), writer.writerow({"speedup": "1", "step_us": saved})
    append()
    assert list(csv.DictReader(FILE.read_text().splitlines(), delimiter=delimiter))[1]["step_us"] == written


def test_the_file_stays_the_same_file_for_its_links_and_its_other_writers():
    append()
    os.link(FILE, "linked.csv")
    with FILE.open("a") as other_writer:
        append()
        other_writer.write("theirs\n")
    assert Path("linked.csv").read_text() == FILE.read_text()
    assert (len(FILE.read_text().splitlines()), sorted(os.listdir())) == (4, ["linked.csv", "sweep.csv"])
