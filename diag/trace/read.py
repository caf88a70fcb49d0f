"""Recognises a trace by its content and reads it."""

import tempfile
from pathlib import Path

from diag.errors import DiagError
from diag.trace import saved
from diag.trace.byte_stream import ByteStream, OnProgress, is_packed
from diag.trace.kineto import read_kineto
from diag.trace.nsys import SQLITE_MAGIC, read_nsys
from diag.trace.recognise import NSYS_REPORT_MAGIC, head_of, why_unreadable
from diag.trace.timeline import Timeline


def read_trace(path: Path, on_progress: OnProgress | None = None, nsys: str | None = None, cores: int = 1) -> Timeline:
    try:
        form = trace_format(path)
        if form == "json":
            return read_kineto(ByteStream(path, on_progress), cores)
        if form == "saved":
            return saved.read_saved(ByteStream(path, on_progress))
        if form == "sqlite":
            return read_nsys(path, on_progress)
        with tempfile.TemporaryDirectory(prefix="diag-") as scratch:
            export = Path(scratch, "export.sqlite")
            if form == "nsys-rep":
                from diag.nsys_tool import Nsys

                Nsys.find(nsys).export(path, export)
            else:
                with export.open("wb") as file:
                    file.writelines(ByteStream(path).unpacked())
            return read_nsys(export, on_progress)
    except OSError as error:
        raise DiagError(f"Cannot read {path}: {error.strerror or error}.") from None
    except DiagError as error:
        raise DiagError(f"Cannot read {path}: {str(error).rstrip('.')}.") from None


def trace_format(path: Path) -> str:
    """One of sqlite, packed sqlite, nsys-rep, saved, or json for all else."""
    head = head_of(path)
    if reason := why_unreadable(head):
        raise DiagError(reason)
    if head.startswith(saved.MAGIC):
        return "saved"
    if head.startswith(SQLITE_MAGIC):
        return "packed sqlite" if is_packed(path) else "sqlite"
    return "nsys-rep" if head.startswith(NSYS_REPORT_MAGIC) else "json"
