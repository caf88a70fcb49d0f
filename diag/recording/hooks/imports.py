"""Waits for the program to import a module. Importing it ourselves would cost it time and fix its settings early."""

import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType


def when_imported(stack: ExitStack, name: str, then: Callable[[], None]) -> None:
    """Calls `then` now, or else once the module has run, unless the stack has closed by then."""
    if name in sys.modules:
        return then()
    finder = _Finder(name, then)
    sys.meta_path = [finder, *sys.meta_path]  # a new list, since another thread may be walking the old one
    stack.callback(finder.remove)


class ImportClock:
    """Adds up the time between two imports that lie inside one outer import, which is nearly all of that one's time."""

    def __init__(self) -> None:
        self.seconds, self._latest_s = 0.0, time.perf_counter()
        sys.meta_path = [self, *sys.meta_path]

    def stop(self) -> None:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> None:
        frame: FrameType | None = sys._getframe()
        imports, now_s = 0, time.perf_counter()
        while frame and imports < 2:
            imports, frame = imports + (frame.f_code.co_name == "_find_and_load"), frame.f_back
        self.seconds += now_s - self._latest_s if imports > 1 else 0
        self._latest_s = now_s


class _Finder:
    def __init__(self, name: str, then: Callable[[], None]) -> None:
        self._name, self._then = name, then

    def remove(self) -> None:
        if self in sys.meta_path:
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name or self not in sys.meta_path:
            return None
        later = [finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and spec.loader:
            loader, execute = spec.loader, spec.loader.exec_module

            def execute_and_notify(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name and self in sys.meta_path:
                    vars(loader).pop("exec_module", None)
                    self.remove()
                    self._then()

            loader.exec_module = execute_and_notify  # type: ignore[method-assign]
        return spec
