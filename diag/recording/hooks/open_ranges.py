"""Finds the profiler ranges that the program has open."""

import sys
import traceback
from weakref import WeakKeyDictionary

from torch.autograd.profiler import record_function

from diag.recording import locations
from diag.recording.hooks.torch_internals import instances_of


class OpenRanges:
    """Those that begin after it is made."""

    def __init__(self) -> None:
        self._earlier = self._entered()
        self._new: WeakKeyDictionary[record_function, int] = WeakKeyDictionary()
        self._is_in_compiled_code = False

    def find_new(self) -> None:
        self._new.update({each: entry for each, entry in self._entered().items() if self._earlier.get(each) != entry})
        # A compiled region has a range that Python cannot see. It ends before the next step does.
        files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe())]
        self._is_in_compiled_code = any(locations.is_torch(file) and "_dynamo" in file for file in files)

    def any_open(self) -> bool:
        was_in_compiled_code, self._is_in_compiled_code = self._is_in_compiled_code, False
        return was_in_compiled_code or any(id(each.record) == entry for each, entry in self._new.items())

    @staticmethod
    def _entered() -> WeakKeyDictionary[record_function, int]:
        """A `with` statement frees its range as it ends. One that decorates a function gets a new record each time."""
        ranges = (each for each in instances_of(record_function) if getattr(each, "record", None) is not None)
        return WeakKeyDictionary({each: id(each.record) for each in ranges})
