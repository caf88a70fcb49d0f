"""Tells whether a file belongs to an installed library."""

import csv
import importlib.metadata
import os
import re
import sys
from contextlib import suppress
from functools import cache

_USUAL_FOLDER = re.compile(r"[\\/](site|dist)-packages[\\/]")


def installed_as(path: str) -> str | None:
    """A library file's path within the folder that it was installed in, as in `torch/nn/functional.py`."""
    if _USUAL_FOLDER.search(path):
        return _USUAL_FOLDER.split(path)[-1]
    # `pip install --target` puts libraries in any folder, even beside the user's own files.
    for folder in [os.path.realpath(entry) for entry in sys.path if isinstance(entry, str)]:
        name = path.removeprefix(folder + os.sep)
        if name != path and name.replace(os.sep, "/") in _files_installed_in(folder):
            return name
    return None


@cache
def _files_installed_in(folder: str) -> frozenset[str]:
    files: set[str] = set()
    for distribution in importlib.metadata.distributions(path=[folder]):
        with suppress(OSError, ValueError, csv.Error):
            # Not `distribution.files`, which also lists the sources of a checkout that has an egg-info folder.
            files.update(row[0] for row in csv.reader((distribution.read_text("RECORD") or "").splitlines()) if row)
    return frozenset(files)
