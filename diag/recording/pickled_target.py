"""Sends a model that lives in the caller's process, such as a notebook's, to the workers."""

import linecache
import marshal
import os
import pickle
import sys
from collections.abc import Mapping
from pathlib import Path
from types import CodeType
from typing import Any

import cloudpickle

from diag.errors import DiagError


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle would drop the file's name, and findings need it
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def pack(offered: Mapping[str, Any], file: Path) -> None:
    cells = {
        name: entry[2]
        for name, entry in list(linecache.cache.items())
        if len(entry) == 4 and entry[1] is None and not os.path.exists(name)
    }
    with file.open("wb") as stream:
        pickle.dump(([os.path.abspath(entry) for entry in sys.path], cells), stream)
        try:
            _Pickler(stream).dump(offered)
        except Exception as error:  # the user's own __reduce__ can raise anything
            raise DiagError(
                f"The model cannot be sent to a worker process ({error}). Give a file with get_model() instead."
            ) from None


def unpack(file: Path) -> Mapping[str, Any]:
    with file.open("rb") as stream:
        sys.path[:], cells = pickle.load(stream)
        for name, lines in cells.items():  # a notebook's source is in no file
            linecache.cache[name] = (0, None, lines, name)
        return pickle.load(stream)
