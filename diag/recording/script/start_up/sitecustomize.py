"""Python imports this as it starts each process of the job, because `diag run` has put this folder on PYTHONPATH.

So Python itself runs the script, and diag attaches once the process imports torch. Waiting for that import lets the
script set environment variables first, as many do. The job may also start a Python that is too old for diag.
"""

from __future__ import annotations

import importlib.util
import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.machinery import PathFinder

_FOLDER = os.path.dirname(__file__)
_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(_FOLDER)))
_settings, _pythons_path, _began_s = os.environ.pop("DIAG_RUN_SETTINGS", ""), list(sys.path), time.perf_counter()


@contextmanager
def _importing_for_diag() -> Iterator[None]:
    """A file of the script's may have the name of a module that diag needs. Each then gets its own."""
    before, path = set(sys.modules), sys.path
    scripts_folders = [folder for folder in path if folder not in _pythons_path]

    def shadowed() -> set[str]:
        needed = sys.stdlib_module_names | {"diag", "msgspec", "nvtx", "psutil"}
        tops = {name.partition(".")[0] for name in sys.modules} & needed
        found = {top for top in tops if getattr(PathFinder.find_spec(top, scripts_folders), "loader", None)}
        return {name for name in sys.modules if name.partition(".")[0] in found}

    def is_scripts(name: str) -> bool:
        places = (os.path.join(os.path.abspath(folder), name.split(".")[0]) for folder in scripts_folders)
        return str(getattr(sys.modules[name], "__file__", "")).startswith(tuple(places))

    set_aside = {name: sys.modules.pop(name) for name in [*filter(is_scripts, shadowed())]}
    sys.path = sorted(path, key=scripts_folders.__contains__)
    try:
        if "diag" not in sys.modules:
            _import_from("diag", os.path.dirname(_PACKAGE))
        yield
    finally:
        sys.path = path
        for name in shadowed() - (before - set(set_aside)):
            del sys.modules[name]
        sys.modules.update(set_aside)


def _import_from(name: str, folder: str) -> None:
    spec = PathFinder.find_spec(name, [folder])
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def _wait_for_torch() -> None:
    with _importing_for_diag():
        from diag.recording.hooks.imports import ImportClock, when_imported

        if os.name == "posix":
            from diag.recording.script.start_up.inheritance import pass_on

            pass_on(_settings)
    for name in [name for name in sys.modules if name.partition(".")[0] == "diag"]:  # the script may have its own
        del sys.modules[name]
    imports = ImportClock()

    def attach() -> None:
        try:
            with _importing_for_diag():
                from diag.recording.script.attach import attach

            attach(_settings, imports, time.perf_counter() - _began_s)
        except Exception as error:  # the script's `import torch` must still succeed
            imports.stop()
            print(f"diag cannot measure {sys.executable}, so it runs without diag: {error!r}", file=sys.stderr)

    when_imported(ExitStack(), "torch", attach)


def _hide_this_folder() -> None:
    """Undoes python_path.with_folder(). A shell may have added to the path since, as in PYTHONPATH=src:$PYTHONPATH."""
    for_unset = os.path.join(_FOLDER, os.curdir)
    given = os.environ.pop("PYTHONPATH", for_unset)
    entries = [entry for entry in given.split(os.pathsep) if entry != _FOLDER]
    entries = ["" if entry.rstrip(os.sep) == for_unset else entry for entry in entries]
    if given != for_unset:
        os.environ["PYTHONPATH"] = os.pathsep.join(entries)
    lacks_cwd = "" in entries and len(entries) > 1 and os.getcwd() not in sys.path
    position = sys.path.index(_FOLDER)
    sys.path[position : position + 1] = [os.getcwd()] * lacks_cwd
    _pythons_path[:] = sys.path
    sys.path_importer_cache.pop(_FOLDER, None)


def _start() -> None:
    _hide_this_folder()
    if _settings and sys.version_info >= (3, 10):
        _wait_for_torch()
    this_module = sys.modules.pop("sitecustomize")
    try:
        if importlib.util.find_spec("sitecustomize"):  # the user's own, which this one was hiding
            importlib.import_module("sitecustomize")
    finally:
        sys.modules.setdefault("sitecustomize", this_module)


_start()
