"""Zip and tar archives of traces, and standard input, as files in a temporary folder."""

import re
import sys
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from diag.errors import DiagError
from diag.trace.byte_stream import PIECE_BYTES, ByteStream, check_unpacked_size
from diag.trace.recognise import TRACE_SUFFIXES, head_of

STANDARD_INPUT = Path("-")
MAX_MEMBERS = 20_000
_TAR_MAGIC_AT = 257
_FAILURES = (OSError, EOFError, RuntimeError, zlib.error, zipfile.BadZipFile, tarfile.TarError, DiagError)


@contextmanager
def unpacked(paths: Sequence[Path]) -> Iterator[list[Path]]:
    """The same paths, with a folder in place of each archive."""
    with tempfile.TemporaryDirectory(prefix="diag-") as scratch:
        found = []
        for number, path in enumerate(paths):
            try:
                found.append(_unpack(path, Path(scratch, str(number))))
            except _FAILURES as error:
                reason = getattr(error, "strerror", None) or str(error).rstrip(".")
                raise DiagError(f"Cannot read {path}: {reason}.") from None
        yield found


def _unpack(path: Path, folder: Path) -> Path:
    if path == STANDARD_INPUT:
        path = folder.with_name("stdin")
        _copy(sys.stdin.buffer, path, 0, None)
    try:
        head = head_of(path) if path.is_file() else b""
    except OSError:  # the reader reports it, in that file's own row
        return path
    if head.startswith(b"PK\x03\x04"):
        members = _zip_members(path)
    elif head[_TAR_MAGIC_AT:].startswith(b"ustar"):
        members = _tar_members(path, folder.with_suffix(".tar"))
    else:
        return path
    total = 0
    for number, (name, content) in enumerate(members):
        if number >= MAX_MEMBERS:
            raise DiagError(f"it holds over {MAX_MEMBERS:,} files")
        # Only the last part of a name is used, so no member can point outside the folder.
        base = re.split(r"[\\/]", name)[-1][-200:]
        if TRACE_SUFFIXES.search(base):
            (folder / str(number)).mkdir(parents=True)
            total = _copy(content, folder / str(number) / base, total, path.stat().st_size)
    if not total:
        raise DiagError("it holds no traces")
    return folder


def _zip_members(path: Path) -> Iterator[tuple[str, IO[bytes]]]:
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            with archive.open(member) as content:
                yield member.filename, content


def _tar_members(path: Path, plain: Path) -> Iterator[tuple[str, IO[bytes]]]:
    with plain.open("wb") as file:
        file.writelines(ByteStream(path).unpacked())
    with tarfile.open(plain, "r:") as archive:
        for member in archive:
            if member.isfile() and (content := archive.extractfile(member)):
                yield member.name, content
    plain.unlink()


def _copy(source: IO[bytes], target: Path, total: int, packed_bytes: int | None) -> int:
    with target.open("wb") as file:
        while piece := source.read(PIECE_BYTES):
            total += len(piece)
            check_unpacked_size(total, packed_bytes or total)
            file.write(piece)
    return total
