"""The child of `diag run`: runs a script as Python would, and attaches diag once the script imports torch.

Waiting for that import lets the script set environment variables first, as many do.
"""

import builtins
import importlib.abc
import importlib.machinery
import json
import os
import runpy
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import ModuleType, TracebackType
from typing import Any

from diag.processes import kill_descendants
from diag.recording.failures import Fault, fault_of
from diag.recording.plan import CUPTI_STAYS, StepPlan


class _Stop(BaseException):
    """--stop. Not an Exception, so that the script's own handlers let it through."""


class _AfterTorchImport(importlib.abc.MetaPathFinder):
    def __init__(self, attach: Callable[[], None]) -> None:
        self.attach = attach

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> Any:
        if name != "torch":
            return None
        others = (
            finder.find_spec(name, path)
            for finder in sys.meta_path
            if finder is not self and hasattr(finder, "find_spec")
        )
        spec = next(filter(None, others), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_then_attach(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == "torch" and self in sys.meta_path:
                    sys.meta_path.remove(self)
                    self.attach()

            spec.loader.exec_module = execute_then_attach  # type: ignore[method-assign]
        return spec


class _Watcher:
    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings, self.process = settings, os.getpid()
        self.finder: Any = None

    def attach(self) -> None:
        if os.getpid() != self.process:
            return
        own_folder = sys.path.pop(0)  # the script's files must not shadow what diag imports
        try:
            from pathlib import Path

            from diag.recording.script.live_run import LiveRun
            from diag.recording.script.step_finder import StepFinder

            options = {name: self.settings[name] for name in ("step", "simulate")}
            run = LiveRun(
                Path(self.settings["evidence_folder"]),
                StepPlan(**self.settings["plan"]),
                self.settings["name"],
                options,
            )
            self.finder = StepFinder(run, self.settings["step"], self._when_done)
        except Exception as error:  # the script's `import torch` must still succeed
            print(f"diag cannot measure this script, which goes on without it: {error!r}", file=sys.stderr)
        finally:
            sys.path.insert(0, own_folder)

    def _when_done(self) -> None:
        if self.settings["stop"]:
            raise _Stop
        if self.finder.run.slows_what_follows():  # now, since the report comes only when the script ends
            print(f"diag: measured. {CUPTI_STAYS}", file=sys.stderr)

    def close(self, error: BaseException | None = None) -> None:
        if self.finder and os.getpid() == self.process:
            self.finder.run.close(self.finder.advice())
            if error:
                self.finder.run.explain(error)

    def has_nothing_left_to_show(self, error: BaseException) -> bool:
        """The simulator has stopped a loop whose steps diag has measured."""
        return bool(self.finder and self.finder.run.done and fault_of(error) == Fault.ENDLESS_READS)


def main() -> None:
    settings, (target, *arguments) = json.loads(sys.argv[1]), sys.argv[2:]
    watcher = _Watcher(settings)
    if settings["lifeline"] is not None:
        os.set_inheritable(settings["lifeline"], False)
        threading.Thread(target=_end_with_diag, args=(settings["lifeline"],), daemon=True).start()
    sys.meta_path.insert(0, _AfterTorchImport(watcher.attach))
    module = sys.modules["__main__"] = ModuleType("__main__")
    vars(module)["__builtins__"] = builtins
    sys.argv = [target, *arguments]
    sys.path.insert(0, os.getcwd() if settings["is_module"] else os.path.dirname(os.path.realpath(target)))
    try:
        if settings["is_module"]:
            runpy._run_module_as_main(target)  # type: ignore[attr-defined]  # what `python -m` itself calls
        else:
            file = module.__file__ = os.path.abspath(target)
            module.__loader__ = importlib.machinery.SourceFileLoader("__main__", file)
            with open(file, "rb") as source:
                code = compile(source.read(), file, "exec", dont_inherit=True)
            exec(code, vars(module))
    except _Stop:
        pass
    except (Exception, KeyboardInterrupt) as error:
        is_harmless = watcher.has_nothing_left_to_show(error)
        watcher.close(error if isinstance(error, Exception) else None)
        if is_harmless:
            return
        traceback = _without_our_frames(error.__traceback__)
        sys.excepthook(type(error), error.with_traceback(traceback), traceback)
        sys.exit(130 if isinstance(error, KeyboardInterrupt) else 1)
    finally:
        watcher.close()


def _end_with_diag(lifeline: int) -> None:
    """The pipe closes when diag is killed outright, and cannot pass that on itself."""
    with suppress(OSError):  # the script may close every file that it does not know
        os.read(lifeline, 1)
        kill_descendants(os.getpid())
        os.kill(os.getpid(), signal.SIGKILL)


def _without_our_frames(traceback: TracebackType | None) -> TracebackType | None:
    ours, entries = os.path.dirname(os.path.dirname(__file__)), []
    while traceback:
        if not traceback.tb_frame.f_code.co_filename.startswith(ours):
            entries.append(traceback)
        traceback = traceback.tb_next
    rebuilt = None
    for entry in reversed(entries):
        rebuilt = TracebackType(rebuilt, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return rebuilt
