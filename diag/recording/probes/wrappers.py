"""Knows each torch.compile wrapper, and whether it was ever called."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch

from diag.evidence import Location, Probe, SignalKind
from diag.recording import locations
from diag.recording.probes.dynamo import graphs_compiled
from diag.recording.probes.patching import wrap
from diag.recording.recorder import Recorder

EnterHook = Callable[[], Callable[[], None]]


@dataclass(eq=False)
class Wrapper:
    context: Any
    name: str
    code: CodeType | None
    at: Location
    called: bool = False

    def add_hook(self, hook: EnterHook) -> None:
        """A new list each time: torch may be walking the old one."""
        self.context.enter_exit_hooks = [*self.context.enter_exit_hooks, hook]

    def remove_hook(self, hook: EnterHook) -> None:
        self.context.enter_exit_hooks = [other for other in self.context.enter_exit_hooks if other is not hook]


class WrapperProbe:
    def __init__(self, recorder: Recorder, stack: ExitStack) -> None:
        self.recorder, self._stack = recorder, stack
        self.wrappers: list[Wrapper] = []
        self.on_new: Callable[[Wrapper], None] = lambda wrapper: None
        self._graphs_before = 0
        with recorder.probing(Probe.UNUSED_WRAPPERS):
            self._graphs_before = graphs_compiled()
            wrap(stack, torch._dynamo.eval_frame.OptimizeContext, "__call__", self._around_creation)

    def _around_creation(self, original: Callable[..., Any], context: Any, function: Any) -> Any:
        with self.recorder.probing(Probe.UNUSED_WRAPPERS):
            callers = [
                frame for frame in locations.stack() if not (locations.is_torch(frame[0]) or _is_probe(frame[0]))
            ]
            # A library's own wrappers are its own business, and torch wraps some things twice.
            asked = callers and (locations.is_users(callers[-1][0]) or locations.is_backend(callers[-1][0]))
            if asked and not any(wrapper.context is context for wrapper in self.wrappers):
                self._register(context, function, locations.locate(callers))
        return original(context, function)

    def _register(self, context: Any, function: Any, at: Location) -> None:
        owner = getattr(function, "__self__", function)
        name = type(owner).__name__ if isinstance(owner, torch.nn.Module) else getattr(function, "__name__", "callable")
        wrapper = Wrapper(context, name, locations.code_of(owner) or locations.code_of(function), at)

        def first_call() -> Callable[[], None]:
            wrapper.called = True
            wrapper.remove_hook(first_call)  # so that nothing of ours runs in later steps
            return lambda: None

        wrapper.add_hook(first_call)
        self._stack.callback(wrapper.remove_hook, first_call)
        self.wrappers.append(wrapper)
        if (getattr(context, "compiler_config", None) or {}).get("triton.cudagraphs"):
            self.recorder.evidence.asked_for_graphs = True
        self.on_new(wrapper)

    def report(self, ran_eagerly: set[CodeType]) -> None:
        """An uncalled wrapper may be inlined in another, or not part of this step. Then it does not run eagerly."""
        called = [wrapper for wrapper in self.wrappers if wrapper.called]
        if called:
            code = called[0].code
            is_users = code and locations.is_users(code.co_filename)
            at = locations.locate([(code.co_filename, code.co_firstlineno)]) if code and is_users else called[0].at
            self.recorder.evidence.compiled_at = at if at.file else None
        compiled_nothing = graphs_compiled() == self._graphs_before
        for wrapper in self.wrappers:
            bypassed = wrapper.code in ran_eagerly and all(wrapper.code is not other.code for other in called)
            if not wrapper.called and (bypassed or (compiled_nothing and not called)):
                self.recorder.add(SignalKind.WRAPPER_UNUSED, wrapper.at, subject=wrapper.name)
        if called and compiled_nothing and not self.recorder.saw(SignalKind.BREAK, SignalKind.FALLBACK):
            self.recorder.add(SignalKind.NOTHING_COMPILED, called[0].at, subject=called[0].name)


def _is_probe(file: str) -> bool:
    return os.path.dirname(file) == os.path.dirname(__file__)
