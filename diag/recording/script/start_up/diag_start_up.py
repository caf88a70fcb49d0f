"""Python imports this as it starts each process of the job, through diag.pth or else sitecustomize.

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

_has_hook = os.environ.pop("DIAG_RUN_HOOK", None) is not None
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

            pass_on(_settings, _has_hook)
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


sys.path[:] = [folder for folder in sys.path if folder != _FOLDER]
sys.path_importer_cache.pop(_FOLDER, None)
if _settings and sys.version_info >= (3, 10):
    _wait_for_torch()
