"""Tells whether a file belongs to an installed library."""

import csv
import importlib.metadata
import os
import re
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path

_USUAL_FOLDER = re.compile(r"[\\/](site|dist)-packages[\\/]")
_MOST_NAMESPACES = 2  # as in google/cloud/storage; the folders further up may be slow to list


def installed_as(path: str) -> str | None:
    """A library file's path within the folder that it was installed in, as in `torch/nn/functional.py`."""
    if _USUAL_FOLDER.search(path):
        return _USUAL_FOLDER.split(path)[-1]
    # `pip install --target` puts libraries in any folder, even beside the user's own files.
    outside_packages = (folder for folder in Path(path).parents if not os.path.exists(folder / "__init__.py"))
    for folder in islice(outside_packages, _MOST_NAMESPACES + 1):
        name = Path(path).relative_to(folder)
        if name.as_posix() in _files_installed_in(str(folder)):
            return str(name)
    return None


@cache
def _files_installed_in(folder: str) -> frozenset[str]:
    files: set[str] = set()
    for distribution in importlib.metadata.distributions(path=[folder]):
        with suppress(OSError, ValueError, csv.Error):
            # Not `distribution.files`, which also lists the sources of a checkout that has an egg-info folder.
            files.update(row[0] for row in csv.reader((distribution.read_text("RECORD") or "").splitlines()) if row)
    return frozenset(files)
