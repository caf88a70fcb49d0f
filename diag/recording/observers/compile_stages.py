"""Splits compile time by function and stage, from the timers that torch keeps for its own logs."""

import os
import re
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from types import CodeType
from typing import Any

import torch

from diag.evidence import Probe
from diag.privacy import quoted
from diag.recording import locations
from diag.recording.hooks.imports import when_imported
from diag.recording.hooks.patching import watch_calls
from diag.recording.observers.dynamo import frame_name
from diag.recording.recorder import Recorder
from diag.results.job import CacheReason, CompiledFunction

MAX_FUNCTIONS = 200
# By the timer's name. Any other timer belongs to the stage that it runs in.
_STAGES = {
    "autotuning": r"autotun|benchmark|coordinate_descent",
    "graph_capture": r"^cudagraph",
    "kernel_compilation": r"^async_compile|^compile_file|codecache\.load|precompil|^aotcodecompiler",
    "inductor": r"^inductor_compile|^compile_fx|^_recursive_\w+_passes|inductor_load",
    "aot_autograd": r"^backend_compile|^create_aot|^entire_backward",
    "dynamo": r"^dynamo$|^entire_frame",
}


class CompileStages:
    """One thread at a time is followed. The others that run meanwhile are its pool of compilers."""

    def __init__(self, recorder: Recorder, stack: ExitStack, compiling: list[CodeType]) -> None:
        self.stages_us = Counter[str]()
        self.functions: dict[tuple[str, str | None, int | None], CompiledFunction] = {}
        self._recorder, self._compiling = recorder, compiling
        self._open: list[tuple[str, str]] = []  # each timer with its stage
        self._thread, self._since_s = 0, 0.0
        self._of_frame: dict[int, CompiledFunction] = {}
        self._function: CompiledFunction | None = None
        self._unassigned_us = Counter[str]()
        self._has_missed = False
        when_imported(stack, "torch._dynamo", lambda: self._install(stack))

    def is_compiling(self) -> bool:
        return bool(self._open)

    def cache_is_temporary(self) -> bool:
        return Path(_cache_folder()).resolve().is_relative_to(Path(tempfile.gettempdir()).resolve())

    def _install(self, stack: ExitStack) -> None:
        with self._recorder.probing(Probe.START_UP):
            logger, on_error = torch._dynamo.utils.ChromiumEventLogger, self._recorder.on_error(Probe.START_UP)
            watch_calls(stack, logger, "log_event_start", self._on_start, on_error)
            watch_calls(stack, logger, "log_event_end", self._on_end, on_error)
            watch_calls(stack, logger, "log_instant_event", self._on_cache_lookup, on_error)

    def _on_start(self, logger: Any, event_name: str, *args: Any, **kwargs: Any) -> None:
        if self._open and self._thread != threading.get_ident():
            return
        stage = next((stage for stage, pattern in _STAGES.items() if re.search(pattern, event_name.lower())), None)
        if not (stage or self._open):  # torch also times some parts of a steady call
            return
        _ = self._cache_was_empty
        self._thread = threading.get_ident()
        self._advance()
        self._open.append((event_name, stage or self._open[-1][1]))
        given = (each for each in (*args, *kwargs.values()) if isinstance(each, torch._guards.CompileId))
        if compile_id := next(given, None) or torch._guards.CompileContext.current_compile_id():
            self._function = self._function or self._function_of(compile_id.frame_id)
        if self._function and event_name == "entire_frame_compile":
            self._function.compiles += 1

    def _on_end(self, logger: Any, event_name: str, *args: Any, **kwargs: Any) -> None:
        names = [name for name, _ in self._open]
        if self._thread != threading.get_ident() or event_name not in names:
            return
        self._advance()
        del self._open[len(names) - 1 - names[::-1].index(event_name) :]
        if not self._open:
            if function := self._function:
                function.stages_us = dict(Counter(function.stages_us) + self._unassigned_us)
                function.total_us = sum(function.stages_us.values())
            self._function, self._unassigned_us = None, Counter()

    def _advance(self) -> None:
        before_s, self._since_s = self._since_s, time.perf_counter()
        if self._open:
            spent = {self._open[-1][1]: (self._since_s - before_s) * 1e6}
            self.stages_us.update(spent)
            self._unassigned_us.update(spent)

    def _function_of(self, frame_id: int) -> CompiledFunction | None:
        if frame_id not in self._of_frame and self._compiling and len(self._of_frame) < MAX_FUNCTIONS:
            code = self._compiling[-1]
            at = locations.locate([*locations.users_stack(), (code.co_filename, code.co_firstlineno)])
            new = CompiledFunction(name=frame_name(code), file=at.file, line=at.line)
            self._of_frame[frame_id] = self.functions.setdefault((new.name, at.file, at.line), new)
        return self._of_frame.get(frame_id)

    def _on_cache_lookup(
        self, logger: Any, event_name: str, time_ns: int, metadata: Any = None, *_: Any, **__: Any
    ) -> None:
        """A hit in AOTAutograd's cache skips Inductor's. Its miss is counted there, but its bypass must be named."""
        cache, _separator, outcome = event_name.rpartition("_cache_")
        function, details = self._function, metadata or {}
        if not function or cache not in ("fx_graph", "autograd"):
            return
        if outcome == "hit":
            function.cache_hits += 1
            return
        function.cache_misses += cache == "fx_graph"
        if outcome == "bypass" or cache == "fx_graph":
            words = quoted(str(details.get("cache_bypass_reason") or ""), 200)
            function.cache_reasons.setdefault(self._reason(outcome, details), words)

    def _reason(self, outcome: str, details: dict[str, Any]) -> CacheReason:
        if outcome in ("bypass", "disabled"):
            return "bypassed" if outcome == "bypass" else "disabled"
        if details.get("cache_status_detailed") == "guard_miss":
            return "guards"
        return "empty" if self._cache_was_empty else "changed"

    @cached_property
    def _cache_was_empty(self) -> bool:
        return next(Path(_cache_folder(), "fxgraph").glob("*/*/*"), None) is None


def _cache_folder() -> str:
    """torch's own cache_dir() would create the folder, and set a variable."""
    folders = sys.modules.get("torch._inductor.runtime.cache_dir_utils")
    return os.environ.get("TORCHINDUCTOR_CACHE_DIR") or (
        folders.default_cache_dir() if folders else tempfile.gettempdir()
    )
