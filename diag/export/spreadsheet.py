"""Appends a sweep's rows to a CSV file, in whatever dialect a spreadsheet has since given it."""

import csv
import io
import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from diag.errors import DiagError
from diag.results import PARTS, Cell, Results, Run
from diag.units import printable

# Files with these columns must stay appendable. A column added later has to be optional.
COLUMNS = (
    *("created", "target", "task", "device", "torch", "backend", "batch_size", "seq_len", "dtype", "status"),
    *("step_us", "samples_per_s", "tokens_per_s", "first_token_us", "iterations_per_s", "peak_memory_bytes"),
    *("baseline", "speedup", "verdict", *(f"{part}_us" for part in PARTS), "bound", "problem", "error"),
)
_IDENTITY = ("created", "target", "task", "backend", "batch_size", "seq_len", "dtype", "status")
_FRACTIONS = ("speedup", *(column for column in COLUMNS if column.endswith(("_us", "_per_s"))))
_HEADER_WITHIN_LINES = 20


@dataclass
class _Dialect:
    columns: list[str]
    delimiter: str = ","
    newline: str = "\n"
    decimal_comma: bool = False
    ends_a_line: bool = True
    has_header: bool = True
    rows: set[tuple[str, ...]] = field(default_factory=set)  # their values of _IDENTITY


def check_appendable(path: Path) -> None:
    try:
        _dialect_of(_read(path.read_bytes() if path.exists() else b"", path)[0], path)
    except OSError as error:
        raise DiagError(f"Cannot read {path}: {error.strerror}.") from None
    if not os.access(path if path.exists() else path.resolve().parent, os.W_OK):
        why = "no permission" if path.resolve().parent.is_dir() else "its folder does not exist"
        raise DiagError(f"Cannot write {path}: {why}.")


def append_cells(path: Path, results: Results, cells: list[tuple[Cell, Run]], only_missing: bool = False) -> None:
    """In place, so that the file keeps its owner, its links and what others write to it.

    With `only_missing`, a row that this sweep has put in the file before is left out.
    """
    try:
        with path.open("a+b", buffering=0) as file:
            if os.name == "posix":  # another sweep may be about to write the header too
                import fcntl

                with suppress(OSError):  # some network file systems have no locks
                    fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(0)
            text, encoding = _read(file.readall(), path)
            dialect = _dialect_of(text, path)
            rows = [_row(results, cell, run, baseline=cells[0][0].backend) for cell, run in cells]
            whole = (text + _as_text(rows, dialect, only_missing)).encode(encoding, errors="surrogateescape")
            _write_whole(file, whole[file.tell() :])
    except OSError as error:
        raise DiagError(f"Cannot write {path}: {error.strerror}.") from None


def _as_text(rows: list[dict[str, object]], dialect: _Dialect, only_missing: bool) -> str:
    if only_missing:
        rows = [row for row in rows if tuple(_field(row.get(name), dialect) for name in _IDENTITY) not in dialect.rows]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=dialect.delimiter, lineterminator=dialect.newline)
    text.write(dialect.newline if rows and not dialect.ends_a_line else "")
    if not dialect.has_header:
        writer.writerow(COLUMNS)
    writer.writerows([_field(row.get(column), dialect) for column in dialect.columns] for row in rows)
    return text.getvalue()


def _write_whole(file: io.FileIO, data: bytes) -> None:
    """Half a row, on a full disk, would spoil the next one too."""
    written = 0
    try:
        while written < len(data):
            written += file.write(data[written:]) or 0
    except OSError:
        if written and file.tell() == os.fstat(file.fileno()).st_size:
            file.truncate(file.tell() - written)
        raise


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


def _read(data: bytes, path: Path) -> tuple[str, str]:
    """The text, and an encoding that gives the same bytes back. A legacy code page's bytes pass through as they are."""
    encoding = json.detect_encoding(data)
    with suppress(UnicodeError):
        text = data.decode(encoding, errors="surrogateescape")
        if text.encode(encoding, errors="surrogateescape") == data and "\0" not in text:
            return text, encoding
    raise DiagError(f"Cannot append to {path}: it is not a text file that diag can add to. Save it as CSV in UTF-8.")


def _dialect_of(text: str, path: Path) -> _Dialect:
    try:
        return (
            _dialect(text)
            if text.strip()
            else _Dialect(list(COLUMNS), ends_a_line=text[-1:] in "\r\n", has_header=False)
        )
    except (ValueError, csv.Error) as error:
        raise DiagError(f"Cannot append to {path}: {error}. The file is unchanged. Give --csv another file.") from None


def _dialect(text: str) -> _Dialect:
    best: tuple[int, str, int, list[str]] = (0, ",", 0, [])
    lines = text.splitlines(keepends=True)
    for delimiter in ",;\t|":
        for number, line in enumerate(lines[:_HEADER_WITHIN_LINES]):
            fields = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            header = [re.sub(r"[\s-]+", "_", name.strip().lower()) for name in fields]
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
        raise ValueError("a quotation mark is never closed, so the new rows would become part of that field")
    rows = list(csv.DictReader(io.StringIO(body, newline=""), header, delimiter=delimiter))
    identities = {tuple((row[column] or "").strip() for column in _IDENTITY) for row in rows}
    newline = "\r\n" if "\r\n" in text else "\r" if "\r" in text else "\n"
    commas = _has_decimal_commas(rows)
    return _Dialect(header, delimiter, newline, commas, text.endswith(("\n", "\r")), rows=identities)


def _has_decimal_commas(rows: list[dict[str, str]]) -> bool:
    """By the last mark in each fraction. One that could also part thousands, as in 8,571, counts only alone."""
    certain, doubtful = list[str](), list[str]()
    for column, value in ((column, (row[column] or "").strip()) for row in rows for column in _FRACTIONS):
        if number := re.fullmatch(r"-?[\d.,'\s]*([.,])\d+([eE][-+]?\d+)?", value):
            may_part_thousands = column != "speedup" and re.fullmatch(r"-?[1-9]\d{0,2}[.,]\d{3}", value)
            if value.count(number[1]) == 1:
                (doubtful if may_part_thousands else certain).append(number[1])
    marks = certain or doubtful
    return marks.count(",") > marks.count(".")
