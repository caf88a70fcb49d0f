"""Hears Dynamo's graph breaks, recompiles and fallbacks. All of it happens at compile time, not in steady steps."""

import ast
import re
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from types import CodeType
from typing import Any

import torch

from diag.evidence import GuardChange, Location, Probe, Signal, SignalKind
from diag.privacy import quoted
from diag.recording import locations
from diag.recording.hooks.imports import when_imported
from diag.recording.hooks.patching import listen, wrap
from diag.recording.observers.guard_words import explain_guard
from diag.recording.recorder import Recorder

_BREAK_LOGGERS = ("symbolic_convert", "convert_frame", "exc")
_BREAK_AT = re.compile(r"in user code at (.+):(\d+)")
_IN_LOOP = re.compile(r"graph break in loop|graph break in a for/while loop", re.IGNORECASE)
_CANNOT_RESUME = re.compile(r"Failed to handle graph break|Graph break: skip|cannot resume from")
_RESUMED = re.compile(r"^(torch_dynamo_resume_in_)+(.+?)(_at_\d+)+$")
_PREAMBLE = re.compile(r"^(Failed to handle graph break|Encountered graph break|Graph break: skip|\*\*\*)")
_MAY_BOUND_A_LOOP = (GuardChange.INTEGER, GuardChange.SHAPE, None)
_ALSO_EXPLAINED_BY = {SignalKind.BREAK: (SignalKind.LOOP_BREAK,), SignalKind.RECOMPILE: (SignalKind.RECOMPILE_LIMIT,)}


def current_compile_id() -> str | None:
    found = torch._guards.CompileContext.current_compile_id()
    return None if found is None else str(found)


def graphs_compiled() -> int:
    return int(torch._dynamo.utils.counters["stats"]["unique_graphs"]) if "torch._dynamo" in sys.modules else 0


def forget_compiled_code() -> None:
    torch._dynamo.reset()


def _breaks_counted() -> int:
    """A break that costs a whole frame, as in a loop, is counted under the second name."""
    counters = torch._dynamo.utils.counters
    return sum(counters["graph_break"].values()) + sum(counters["unimplemented"].values())


def _class_names(error: Exception) -> list[str]:
    return [kind.__name__ for kind in type(error).__mro__]


def compile_cache_state() -> str | None:
    if "torch._dynamo" not in sys.modules:
        return None
    counters = torch._dynamo.utils.counters["inductor"]
    hits, misses = counters["fxgraph_cache_hit"], counters["fxgraph_cache_miss"] + counters["fxgraph_cache_bypass"]
    inductor = sys.modules.get("torch._inductor.config")
    if inductor and not inductor.fx_graph_cache and graphs_compiled():
        return "off"
    return "partly warm" if hits and misses else "warm" if hits else "cold" if misses else None


class DynamoProbe:
    def __init__(self, recorder: Recorder, stack: ExitStack) -> None:
        self.recorder = recorder
        self._breaks_before: int | None = None
        self.compiling: list[CodeType] = []
        self._last_recompile: Signal | None = None
        self._last_break: Location | None = None
        self._witnessed: set[tuple[Probe, SignalKind]] = set()  # what Dynamo's behaviour showed, whatever it logged
        when_imported(stack, "torch._dynamo", lambda: self._install(stack))

    def _install(self, stack: ExitStack) -> None:
        recorder, convert_frame = self.recorder, sys.modules.get("torch._dynamo.convert_frame")
        with recorder.probing(Probe.GRAPH_BREAKS):
            torch._dynamo.symbolic_convert.graph_break_log  # noqa: B018  (fails if the logger has moved)
            for module in _BREAK_LOGGERS:
                listen(stack, f"torch._dynamo.{module}.__graph_breaks", self._on_break)
            wrap(stack, convert_frame, "_compile", self._around_compile)
        with recorder.probing(Probe.BREAKS_IN_LOOPS):
            wrap(stack, convert_frame, "transform_code_object", self._around_tracing)
        with recorder.probing(Probe.RECOMPILES):
            wrap(stack, convert_frame, "get_and_maybe_log_recompilation_reasons", self._around_reasons)
        with recorder.probing(Probe.LIMIT_AND_FALLBACKS):
            listen(stack, "torch._dynamo.convert_frame", self._on_warning)
            wrap(stack, convert_frame, "exceeds_recompile_limit", self._around_limit_test)
        with recorder.probing(Probe.GRAPH_BREAKS):
            self._breaks_before = _breaks_counted()

    def cross_check(self) -> None:
        """A reworded message must not pass for health: what Dynamo did has to agree with what was heard."""
        with self.recorder.probing(Probe.GRAPH_BREAKS):
            gave_up = self.recorder.saw(SignalKind.RECOMPILE_LIMIT, SignalKind.FALLBACK)
            if self._breaks_before is not None and _breaks_counted() > self._breaks_before and not gave_up:
                self._witness(Probe.GRAPH_BREAKS, SignalKind.BREAK)
        for probe, kind in self._witnessed:
            if not self.recorder.saw(kind, *_ALSO_EXPLAINED_BY.get(kind, ())):
                self.recorder.blind(
                    probe,
                    "Dynamo's internal state shows that this happened, but diag did not recognise Dynamo's log message",
                )

    def _witness(self, probe: Probe, kind: SignalKind) -> None:
        if not self.recorder.muted:
            self._witnessed.add((probe, kind))

    def _around_compile(self, original: Callable[..., Any], code: CodeType, *args: Any, **kwargs: Any) -> Any:
        self.compiling.append(code)
        self._last_recompile = self._last_break = None
        began = time.perf_counter()
        try:
            return original(code, *args, **kwargs)
        except Exception as error:
            if torch._dynamo.config.suppress_errors and "BackendCompilerFailed" in _class_names(error):
                self._witness(Probe.LIMIT_AND_FALLBACKS, SignalKind.FALLBACK)
            raise
        finally:
            if getattr(kwargs.get("compile_id"), "frame_compile_id", 0) and kwargs.get("cache_entry") is not None:
                self._witness(Probe.RECOMPILES, SignalKind.RECOMPILE)
            self.compiling.pop()
            if self._last_recompile:
                self._last_recompile.took_us = (time.perf_counter() - began) * 1e6

    def _around_tracing(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Before torch 2.10 only an exception says that the break was in a loop."""
        try:
            return original(*args, **kwargs)
        except Exception as error:
            if self.compiling and self._last_break and _IN_LOOP.search(str(error)) and not self._said_loop():
                self.recorder.add(SignalKind.LOOP_BREAK, self._last_break, subject=frame_name(self.compiling[-1]))
            raise

    def _said_loop(self) -> bool:
        return any(signal.at == self._last_break for signal in self.recorder.saw(SignalKind.LOOP_BREAK))

    def _on_break(self, message: str) -> None:
        with self.recorder.probing(Probe.GRAPH_BREAKS):
            found, function = _BREAK_AT.search(message), frame_name(self.compiling[-1]) if self.compiling else ""
            if found:
                traced = locations.frames_in(message.partition("User code traceback")[2])
                self._last_break = locations.locate([*locations.users_stack(), *traced, (found[1], int(found[2]))])
                signal = self.recorder.add(
                    SignalKind.BREAK, self._last_break, _reason(message), subject=function, region=current_compile_id()
                )
                signal.skips_function |= bool(_CANNOT_RESUME.search(message))
            if self._last_break and _IN_LOOP.search(message):
                self.recorder.add(SignalKind.LOOP_BREAK, self._last_break, _reason(message), subject=function)

    def _around_reasons(self, original: Callable[..., Any], entries: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
        reasons = original(entries, frame, *args, **kwargs)
        with self.recorder.probing(Probe.RECOMPILES):
            code, reason = frame.f_code, reasons[0] if reasons else ""
            scope = {**frame.f_globals, **frame.f_locals}
            text, change = explain_guard(reason, scope) if reason else ("torch gave no reason", None)
            at = locations.locate([*locations.users_stack(), *_definition(frame), *_guarded_at(reason, code)])
            self._last_recompile = self.recorder.add(
                SignalKind.RECOMPILE,
                at,
                text,
                change=GuardChange.LOOP_BOUND if change in _MAY_BOUND_A_LOOP and _begins_a_loop(at) else change,
                subject=frame_name(code),
                region=current_compile_id(),
            )
        return reasons

    def _on_warning(self, message: str) -> None:
        with self.recorder.probing(Probe.LIMIT_AND_FALLBACKS):
            failed = re.match(r"WON'T CONVERT (\S+) (.+) line (\d+)", message)
            if failed and "recompile limit exceeded" not in message:
                errors = re.findall(r"^[\w.]*(?:Error|Exception|Failed|Unsupported)\b.*$", message, re.MULTILINE)
                at = locations.locate([*locations.users_stack(), (failed[2], int(failed[3]))])
                self.recorder.add(
                    SignalKind.FALLBACK, at, quoted(errors[-1] if errors else "see the log", 200), subject=failed[1]
                )

    def _around_limit_test(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        answer = original(*args, **kwargs)
        with self.recorder.probing(Probe.LIMIT_AND_FALLBACKS):
            if answer[0]:
                self._on_limit()
        return answer

    def _on_limit(self) -> None:
        refused = self._last_recompile
        if refused is None:
            self.recorder.add(
                SignalKind.RECOMPILE_LIMIT, locations.locate(locations.users_stack()), "unknown", subject="a function"
            )
        elif not self.recorder.muted:
            refused.kind = SignalKind.RECOMPILE_LIMIT  # this one was asked for, and never happened


def frame_name(code: CodeType) -> str:
    name = _RESUMED.sub(r"\2", code.co_name)
    return name if locations.is_users(code.co_filename) or name not in ("inner", "wrapper") else "forward"


def _begins_a_loop(at: Location) -> bool:
    """One over numbers: a `while`, or a call of range()."""
    nodes = locations.syntax_at(at)
    return any(
        isinstance(node, ast.While) or getattr(getattr(node, "func", None), "id", "") == "range" for node in nodes
    )


def _definition(frame: Any) -> locations.Frames:
    """Where the frame is a library's decorator, the user's function inside it follows."""
    wrapped = [*frame.f_locals.values()][:8] if not locations.is_users(frame.f_code.co_filename) else []
    inner = locations.defined_at(*filter(callable, wrapped))
    own = [(frame.f_code.co_filename, frame.f_code.co_firstlineno)]
    return [(inner.file, inner.line)] if inner.file and inner.line else own


def _guarded_at(reason: str, code: CodeType) -> locations.Frames:
    """Newer torch gives a stack. Older torch gives a comment, with the start of the path cut off."""
    if frames := locations.frames_in(reason):
        return frames
    comment = re.search(r"# (\S+\.py):(\d+) in ", reason)
    return [(code.co_filename, int(comment[2]))] if comment and code.co_filename.endswith(comment[1]) else []


def _reason(message: str) -> str:
    """Dynamo's headline, then its explanation and context, without the stack."""
    body = message.partition("Reason:")[2].split("For more details")[0].split("User code traceback")[0]
    lines = [line.strip() for line in body.splitlines()]
    kept = [line for line in lines if line and not line.startswith("Hint") and not _PREAMBLE.match(line)]
    return quoted("\n".join(kept[:3]), 500) or "no reason given"
