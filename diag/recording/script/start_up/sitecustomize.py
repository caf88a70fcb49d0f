"""Python imports this as it starts the user's script, because `diag run` has put this folder on PYTHONPATH.

So Python itself runs the script, and diag attaches once the script imports torch. Waiting for that import lets the
script set environment variables first, as many do.
"""

import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.machinery import PathFinder

_FOLDER = os.path.dirname(__file__)
_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(_FOLDER)))
_WHAT_DIAG_IMPORTS = sys.stdlib_module_names | {"diag", "msgspec", "nvtx", "psutil"}
_settings, _script_folder, _process = (
    os.environ.pop("DIAG_RUN_SETTINGS"),
    os.environ.pop("DIAG_RUN_FOLDER"),
    os.getpid(),
)


@contextmanager
def _importing_for_diag() -> Iterator[None]:
    """A file of the script's may have the name of a module that diag needs. Each then gets its own."""

    def shadowed() -> set[str]:
        tops = {name.partition(".")[0] for name in sys.modules} & _WHAT_DIAG_IMPORTS
        found = {top for top in tops if getattr(PathFinder.find_spec(top, [_script_folder]), "loader", None)}
        return {name for name in sys.modules if name.partition(".")[0] in found}

    def is_scripts(name: str) -> bool:
        return str(getattr(sys.modules[name], "__file__", "")).startswith(
            os.path.join(_script_folder, name.split(".")[0])
        )

    before, path = set(sys.modules), sys.path
    set_aside = {name: sys.modules.pop(name) for name in [*filter(is_scripts, shadowed())]}
    sys.path = [folder for folder in path if os.path.abspath(folder) != _script_folder]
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


def _attach() -> None:
    if os.getpid() != _process:  # a forked child has imported torch
        return
    try:
        with _importing_for_diag():
            from diag.recording.script.attach import attach

        attach(_settings)
    except Exception as error:  # the script's `import torch` must still succeed
        print(f"diag cannot measure this script, so the script runs without diag: {error!r}", file=sys.stderr)


def _hide_this_folder() -> None:
    """From the script, and from the processes that it starts."""
    sys.path.remove(_FOLDER)
    sys.path_importer_cache.pop(_FOLDER, None)
    _, has_more, users_path = os.environ.pop("PYTHONPATH").partition(os.pathsep)
    if has_more:
        os.environ["PYTHONPATH"] = users_path


def _start() -> None:
    _hide_this_folder()
    with _importing_for_diag():
        from diag.recording.hooks.imports import when_imported
    when_imported(ExitStack(), "torch", _attach)
    this_module = sys.modules.pop("sitecustomize")
    try:
        if importlib.util.find_spec("sitecustomize"):  # the user's own, which this one was hiding
            importlib.import_module("sitecustomize")
    finally:
        sys.modules.setdefault("sitecustomize", this_module)


_start()
