"""Which code a worker ran, so that a later command can tell whether it has changed since."""

import gzip
import hashlib
import os
import sys
import sysconfig
import time
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType

import msgspec

from diag import store
from diag.recording import locations

Stamps = dict[str, str]  # by the file's path
UNKNOWN = "changed while it ran"
_INSTALLED = ("site-packages", "dist-packages")


class ImportedCode:
    """In a worker, from its start."""

    def __init__(self, target: str, folder: Path) -> None:
        self._began_s, self._file, self._stamps = time.time(), folder / store.IMPORTS, Stamps()
        self._target = [os.path.abspath(target)] if os.path.isfile(target) else _files_of_local_model(target)
        self._stamp_imports()

    def _stamp_imports(self) -> None:
        """As each is read, since a target may write a module and then import it."""
        get_code = SourceFileLoader.get_code

        def stamp_and_get_code(loader: SourceFileLoader, fullname: str) -> CodeType | None:
            if locations.is_users(file := os.path.abspath(loader.path)):
                with suppress(OSError):
                    self._stamps.setdefault(file, stamp_of(file))
            return get_code(loader, fullname)

        SourceFileLoader.get_code = stamp_and_get_code  # type: ignore[method-assign, assignment]

    def save(self) -> None:
        modules = (vars(module).get("__file__") for module in list(sys.modules.values()) if hasattr(module, "__dict__"))
        for file in {*self._target, *(os.path.abspath(file) for file in modules if isinstance(file, str))}:
            with suppress(OSError):
                if file not in self._stamps and _can_change(file):
                    is_unsure = _goes_by_content(file) and self._began_s < os.path.getmtime(file) <= time.time()
                    self._stamps[file] = UNKNOWN if is_unsure else stamp_of(file)
        with suppress(OSError):
            self._file.write_bytes(gzip.compress(store.as_json(self._stamps), compresslevel=1))


def _files_of_local_model(target: str) -> list[str]:
    folder = target.partition(":")[2]
    return [str(file.absolute()) for file in Path(folder).glob("*.*")] if os.path.isdir(folder) else []


def _can_change(file: str) -> bool:
    """Leaves out Python's own library, which may differ in its dates between a cluster's nodes, and generated code."""
    is_standard = file.startswith(sysconfig.get_path("stdlib")) and not any(part in file for part in _INSTALLED)
    return not (is_standard or locations.is_generated(file))


def _goes_by_content(file: str) -> bool:
    return file.endswith(".py") and locations.is_users(file)


def stamp_of(file: str) -> str:
    """The user's own code goes by its content. The thousands of installed files go by their size and date."""
    if _goes_by_content(file):
        return hashlib.sha256(Path(file).read_bytes()).hexdigest()
    details = os.stat(file)
    return f"{details.st_size} {details.st_mtime_ns}"


def stamps_in(run_folder: Path) -> list[Stamps]:
    """One for each worker. Of one that has a trace and no list of files, nothing is known."""
    found = []
    for folder in run_folder.glob(f"{store.EVIDENCE_FOLDERS}/*"):
        file = folder / store.IMPORTS
        try:
            found.append(msgspec.json.decode(gzip.decompress(file.read_bytes()), type=Stamps))
        except (OSError, EOFError, msgspec.DecodeError):
            found += [{str(file): UNKNOWN}] if (folder / store.TRACE).exists() else []
    return found


def changed_since(stamps: Stamps) -> str | None:
    """A file that is no longer as it was, if there is one."""
    for file, stamp in stamps.items():
        try:
            if stamp_of(file) != stamp:
                return file
        except OSError:
            return file
    return None
