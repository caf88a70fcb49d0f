"""Knows each torch.compile wrapper, and whether it was ever called."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch

from diag.evidence import Location, Probe, SignalKind
from diag.recording import locations
from diag.recording.hooks.compiled_calls import add_hook, remove_hook
from diag.recording.hooks.imports import when_imported
from diag.recording.hooks.patching import Leave, watch_calls
from diag.recording.observers.dynamo import graphs_compiled
from diag.recording.recorder import Recorder

MAX_WRAPPERS = 1000


@dataclass(eq=False)
class Wrapper:
    name: str
    code: CodeType | None
    at: Location
    module: Callable[[], torch.nn.Module | None] = lambda: None  # one that was compiled in place, by Module.compile()
    model: Callable[[], torch.nn.Module | None] = lambda: None  # what is compiled, if that is a module or its method
    called: bool = False


class WrapperProbe:
    def __init__(self, recorder: Recorder, stack: ExitStack) -> None:
        self.recorder, self._stack = recorder, stack
        self.wrappers: list[Wrapper] = []
        self._by_context: weakref.WeakKeyDictionary[Any, Wrapper] = weakref.WeakKeyDictionary()
        self._graphs_before = 0
        when_imported(stack, "torch._dynamo", self._install)

    def root_of(self, context: Any) -> Any:
        """What a call through this context of Dynamo's is a call of, if the user asked for it."""
        wrapper = self._by_context.get(context)
        module = wrapper.module() if wrapper else None
        return wrapper if module is None else module

    def compiled_models(self) -> list[torch.nn.Module]:
        return [model for wrapper in self.wrappers if wrapper.called and (model := wrapper.model()) is not None]

    def _install(self) -> None:
        with self.recorder.probing(Probe.UNUSED_WRAPPERS):
            self._graphs_before = graphs_compiled()
            on_error = self.recorder.on_error(Probe.UNUSED_WRAPPERS)
            kind = torch._dynamo.eval_frame._TorchDynamoContext
            watch_calls(self._stack, kind, "__call__", self._on_creation, on_error)

    def _on_creation(self, context: Any, function: Any) -> None:
        callers = [
            frame
            for frame in locations.stack()
            if not (locations.is_torch(frame[0]) or locations.is_observer(frame[0]))
        ]
        # A library's own wrappers are its own business, and torch wraps some things twice.
        asked = callers and (locations.is_users(callers[-1][0]) or locations.is_backend(callers[-1][0]))
        if not asked or context in self._by_context:
            return
        if len(self.wrappers) < MAX_WRAPPERS:
            self._register(context, function, locations.locate(callers))
        else:
            self.recorder.warn(f"diag tracks only the first {MAX_WRAPPERS:,} calls of torch.compile.")

    def _register(self, context: Any, function: Any, at: Location) -> None:
        owner = getattr(function, "__self__", function)
        name = type(owner).__name__ if isinstance(owner, torch.nn.Module) else getattr(function, "__name__", "callable")
        wrapper = Wrapper(name, locations.code_of(owner) or locations.code_of(function), at)
        if isinstance(owner, torch.nn.Module) and getattr(function, "__name__", "") == "_call_impl":
            wrapper.module = weakref.ref(owner)
        if isinstance(owner, torch.nn.Module):
            wrapper.model = weakref.ref(owner)
        its_context = weakref.ref(context)

        def forget() -> None:
            if living := its_context():
                remove_hook(living, first_call)

        def first_call() -> Leave:
            wrapper.called = True
            forget()  # so that nothing of ours runs in later steps
            return lambda: None

        add_hook(context, first_call)
        self._stack.callback(forget)
        self.wrappers.append(wrapper)
        self._by_context[context] = wrapper
        if (getattr(context, "compiler_config", None) or {}).get("triton.cudagraphs"):
            self.recorder.evidence.graphs.asked_for_graphs = True

    def report(self, ran_eagerly: set[CodeType]) -> None:
        """An uncalled wrapper may be inlined in another, or not part of this step. Then it does not run eagerly."""
        called = [wrapper for wrapper in self.wrappers if wrapper.called]
        if called:
            code = called[0].code
            is_users = code and locations.is_users(code.co_filename)
            at = locations.locate([(code.co_filename, code.co_firstlineno)]) if code and is_users else called[0].at
            self.recorder.evidence.compiler.compiled_at = at if at.file else None
        compiled_nothing = graphs_compiled() == self._graphs_before
        for wrapper in self.wrappers:
            bypassed = wrapper.code in ran_eagerly and all(wrapper.code is not other.code for other in called)
            if not wrapper.called and (bypassed or (compiled_nothing and not called)):
                self.recorder.add(SignalKind.WRAPPER_UNUSED, wrapper.at, subject=wrapper.name)
        if called and compiled_nothing and not self.recorder.saw(SignalKind.BREAK, SignalKind.FALLBACK):
            self.recorder.add(SignalKind.NOTHING_COMPILED, called[0].at, subject=called[0].name)
