"""Puts diag's sitecustomize on a child's PYTHONPATH, in a way that it can undo. Every process of a job imports this."""

import os

FOLDER = os.path.join(os.path.dirname(__file__), "script", "start_up")
SETTINGS_VARIABLE = "DIAG_RUN_SETTINGS"


def with_folder(users_path: str | None) -> str:
    """An empty entry would mean the working directory. So the folder's spelling says that there was no path, or ""."""
    if users_path:
        return FOLDER + os.pathsep + users_path
    return os.path.join(FOLDER, os.curdir) + ("" if users_path is None else os.sep)
