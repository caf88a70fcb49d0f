"""Saves the profiler's trace in a run folder."""

import errno
import gzip
import mmap
import os
import re
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

from diag.privacy import redact
from diag.trace.names import Kind, Role, role_of

# Of all that a trace holds, only these names are text that the program made up, perhaps from its arguments.
_RANGE_NAME = re.compile(rb'user_annotation",\s*"name": "(?!Optimizer\.|nccl:)(.*)(?=",\s*"pid")')
_OWN_PATH = re.compile(rb'"traceName": "((?:[^"\\]|\\.)*)')  # it is in $TMPDIR


def save_trace(export: Callable[[str], None], path: Path) -> None:
    """torch's own gzip export uses the slowest level, and leaves half a file if interrupted."""
    packed, as_saved = path.with_name(f".{path.name}"), cache(_without_private_values)
    try:
        with tempfile.TemporaryDirectory(prefix="diag-") as scratch, gzip.open(packed, "wb", compresslevel=1) as target:
            export(plain := str(Path(scratch, path.stem)))
            if not (Path(plain).exists() and Path(plain).stat().st_size):  # torch only logs a failed write
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), tempfile.gettempdir())
            with open(plain, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as trace:
                changes = [(name.span(1), as_saved(name[1])) for name in _RANGE_NAME.finditer(trace)]
                if own_path := _OWN_PATH.search(trace, max(trace.rfind(b'"traceName"'), 0)):
                    changes.append((own_path.span(1), path.stem.encode()))
                for (start, end), name in sorted(changes):
                    _copy(trace, start - trace.tell(), target)
                    target.write(name)
                    trace.seek(end)
                _copy(trace, len(trace) - trace.tell(), target)
        packed.replace(path)
    finally:
        packed.unlink(missing_ok=True)


def _without_private_values(name: bytes) -> bytes:
    """The ranges of torch and of diag stay whole, since the analysis knows them by name."""
    text = name.decode(errors="replace")
    return redact(text).encode() if role_of(Kind.ANNOTATION, text) == Role.RANGE else name


def _copy(source: mmap.mmap, n_bytes: int, target: gzip.GzipFile) -> None:
    while piece := source.read(min(n_bytes, 2**20)):
        n_bytes -= target.write(piece)
