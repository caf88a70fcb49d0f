"""Finds the function that --step names, on any thread. Until it is found, every Python call is slower."""

import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable
from types import CodeType, FrameType

from diag.recording import locations
from diag.recording.hooks.patching import OnError, Watch, hide_from_dynamo

_LIBRARY_CALLS = 50  # with no model inside, after which a library's function of that name is taken
_CHECK_EVERY_S = 1.0


class FunctionSearch:
    """Libraries have functions named `handle` or `step` too. One of those must have the model inside it."""

    def __init__(
        self, name: str, on_found: Callable[[FrameType], None], on_second: Callable[[], None], on_error: OnError
    ) -> None:
        self.is_on = self.is_possible = not (sys.getprofile() or threading.getprofile())
        self._name, self._short_name = name, name.rpartition(".")[2]
        self._found, self._tick = Watch(on_found, on_error), Watch(on_second, on_error)
        self._library_calls, self._checked_s = Counter[CodeType](), time.monotonic()
        if self.is_on:
            threading.setprofile(self._on_event)
            sys.setprofile(self._on_event)

    def on_model_call(self) -> None:
        if self.is_on and self._library_calls:
            frames = [
                frame for frame, _ in traceback.walk_stack(sys._getframe(1)) if frame.f_code in self._library_calls
            ]
            if frames:
                self._found.enter(frames[-1])

    def stop(self) -> None:
        """Other threads let go at their next call."""
        self.is_on = False
        if threading.getprofile() == self._on_event:
            threading.setprofile(None)
        if sys.getprofile() == self._on_event:
            sys.setprofile(None)

    def _on_event(self, frame: FrameType, event: str, value: object) -> None:
        if not self.is_on:
            self.stop()
        elif event == "call" and frame.f_code.co_name == self._short_name:
            self._on_namesake(frame)
        elif event == "call" and time.monotonic() - self._checked_s > _CHECK_EVERY_S:
            self._checked_s = time.monotonic()
            self._tick.enter()

    def _on_namesake(self, frame: FrameType) -> None:
        code = frame.f_code
        if not f".{locations.function_name(code)}".endswith(f".{self._name}") or locations.is_diags(code.co_filename):
            return
        if not locations.is_users(code.co_filename):
            self._library_calls[code] += not locations.is_standard(code.co_filename)
        if locations.is_users(code.co_filename) or self._library_calls[code] >= _LIBRARY_CALLS:
            self._found.enter(frame)


hide_from_dynamo(FunctionSearch._on_event)
