"""Appends a sweep's rows to a CSV file, in whatever dialect a spreadsheet has since given it."""

import codecs
import csv
import io
import os
import re
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from diag import store
from diag.errors import DiagError
from diag.results import PARTS, Cell, Results, Run
from diag.units import printable

# Files with these columns must stay appendable. A column added later has to be optional.
COLUMNS = (
    *("created", "target", "task", "device", "torch", "backend", "batch_size", "seq_len", "dtype", "status"),
    *("step_us", "samples_per_s", "tokens_per_s", "first_token_us", "iterations_per_s", "peak_memory_bytes"),
    *("baseline", "speedup", "verdict", *(f"{part}_us" for part in PARTS), "bound", "problem", "error"),
)
_HEADER_WITHIN_LINES = 20
_MARKS = ((codecs.BOM_UTF8, "utf-8"), (codecs.BOM_UTF16_LE, "utf-16-le"), (codecs.BOM_UTF16_BE, "utf-16-be"))


@dataclass
class _Dialect:
    columns: list[str]
    encoding: str = "utf-8"
    delimiter: str = ","
    newline: str = "\n"
    decimal_comma: bool = False
    ends_a_line: bool = True


def check_appendable(path: Path) -> None:
    _read(path)
    if not os.access(path if path.exists() else path.resolve().parent, os.W_OK):
        why = "no permission" if path.resolve().parent.is_dir() else "its folder does not exist"
        raise DiagError(f"Cannot write {path}: {why}.")


def append_cells(path: Path, results: Results, cells: list[tuple[Cell, Run]]) -> None:
    """Under a lock, since the file is read and then replaced, and another sweep may be doing the same."""
    real = path.resolve()
    try:
        with FileLock(real.with_name(f".{real.name}.lock")):
            _append(path, results, cells)
    except OSError as error:
        raise DiagError(f"Cannot write {path}: {error.strerror}.") from None


def _append(path: Path, results: Results, cells: list[tuple[Cell, Run]]) -> None:
    existing, dialect = _read(path)
    text = io.StringIO()
    text.write("" if dialect.ends_a_line else dialect.newline)
    writer = csv.writer(text, delimiter=dialect.delimiter, lineterminator=dialect.newline)
    if not existing:
        writer.writerow(COLUMNS)
    for cell, run in cells:
        values = _row(results, cell, run, baseline=cells[0][0].backend)
        writer.writerow(_field(values.get(column), dialect) for column in dialect.columns)
    store.write_atomically(
        path.resolve(), existing + text.getvalue().encode(dialect.encoding, errors="backslashreplace")
    )


def _row(results: Results, cell: Cell, run: Run, baseline: str) -> dict[str, object]:
    parts = {f"{part}_us": us for part, us in cell.parts.parts().items()} if cell.parts and not cell.simulated else {}
    own = {column: getattr(cell, column) for column in COLUMNS if hasattr(cell, column)}
    if cell.simulated:  # its host time would pass for a step's, beside measured rows
        own["step_us"] = None
    setting = {"task": run.environment.get("task"), "torch": run.environment.get("torch"), "device": run.device}
    return {
        "created": results.created,
        "target": results.target,
        "baseline": baseline,
        **setting,
        **cell.metrics,
        **own,
        **parts,
    }


def _field(value: object, dialect: _Dialect) -> str:
    if isinstance(value, float):
        return f"{value:.3f}".replace(".", "," if dialect.decimal_comma else ".")
    text = "" if value is None else printable(" ".join(str(value).split()))
    # An apostrophe keeps a spreadsheet from running the text as a formula.
    return f"'{text}" if isinstance(value, str) and text.startswith(("=", "+", "-", "@")) else text


def _read(path: Path) -> tuple[bytes, _Dialect]:
    try:
        data = path.read_bytes() if path.exists() else b""
    except OSError as error:
        raise DiagError(f"Cannot read {path}: {error.strerror}.") from None
    try:
        encoding, text = _decode(data)
        return (data, _dialect(text, encoding)) if text.strip() else (b"", _Dialect(list(COLUMNS)))
    except (ValueError, csv.Error) as error:
        raise DiagError(f"Cannot append to {path}: {error}. The file is untouched; name another one.") from None


def _decode(data: bytes) -> tuple[str, str]:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding, data.removeprefix(mark).decode(encoding)
    if b"\0" in data:
        raise ValueError("it is not a text file (save a workbook as CSV first)")
    try:
        return "utf-8", data.decode()
    except UnicodeDecodeError:
        return "ascii", data.decode("latin-1")  # some legacy code page; ASCII is safe in all of them


def _dialect(text: str, encoding: str) -> _Dialect:
    best: tuple[int, str, int, list[str]] = (0, ",", 0, [])
    lines = text.splitlines(keepends=True)
    for delimiter in ",;\t|":
        for number, line in enumerate(lines[:_HEADER_WITHIN_LINES]):
            fields = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            header = [re.sub(r"[\s-]+", "_", field.strip().lower()) for field in fields]
            if len(set(header) & set(COLUMNS)) > best[0]:
                best = (len(set(header) & set(COLUMNS)), delimiter, number, header)
    found, delimiter, number, header = best
    if found < len(COLUMNS) / 2:
        raise ValueError("it does not have the header of a diag sweep")
    if missing := [column for column in COLUMNS if column not in header]:
        raise ValueError(f"its header lacks {', '.join(missing)}, so those values would be lost")
    if repeated := [column for column in COLUMNS if header.count(column) > 1]:
        raise ValueError(f"its header has {repeated[0]} twice")
    body = "".join(lines[number + 1 :])
    if body.count('"') % 2:
        raise ValueError("a quotation mark is never closed, so it would swallow the new rows")
    rows = csv.DictReader(io.StringIO(body, newline=""), header, delimiter=delimiter)
    numbers = [(row[column] or "").strip() for row in rows for column in ("speedup", "step_us")]
    # A speed-up is never in the thousands, so a lone comma in one is a decimal mark.
    commas = any(re.fullmatch(r"\d+,\d+", value) for value in numbers[::2])
    points = any(re.fullmatch(r"\d+\.\d+", value) for value in numbers[::2])
    commas = commas or (delimiter == ";" and not points and any(re.search(r",\d+$", value) for value in numbers))
    newline = "\r\n" if "\r\n" in text else "\r" if "\r" in text else "\n"
    return _Dialect(header, encoding, delimiter, newline, commas, text.endswith(("\n", "\r")))
