"""Starts diag where diag.pth is not installed, as in a checkout. `diag run` has then put this folder on PYTHONPATH."""

import importlib.util
import os
import sys

_FOLDER = os.path.dirname(__file__)


def _start() -> None:
    users_path = [folder for folder in os.environ.pop("PYTHONPATH", _FOLDER).split(os.pathsep) if folder != _FOLDER]
    if users_path:
        os.environ["PYTHONPATH"] = os.pathsep.join(users_path)
    importlib.import_module("diag_start_up")
    this_module = sys.modules.pop("sitecustomize")
    try:
        if importlib.util.find_spec("sitecustomize"):  # the user's own, which this one was hiding
            importlib.import_module("sitecustomize")
    finally:
        sys.modules.setdefault("sitecustomize", this_module)


_start()
