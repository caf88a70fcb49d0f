"""Notices the calls of a program's outermost modules and compiled functions.

torch's module hooks cannot serve: they turn off its fused layers, are pickled with the model, and are traced by Dynamo.
So until the roots are known a descriptor stands on Module._call_impl. After that each root has a hook in the attribute
that Module.compile() uses, which torch leaves out of copies and pickles. Both are withdrawn while compiled code runs.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch

from diag.evidence import Probe
from diag.recording.hooks.compiled_calls import watch_compiled_calls
from diag.recording.hooks.patching import Leave, OnError, Watch, drop_own_frames, make_transparent, replace
from diag.recording.hooks.ranges import Range
from diag.recording.hooks.torch_internals import is_being_traced
from diag.recording.observers.wrappers import WrapperProbe
from diag.recording.recorder import Recorder
from diag.trace import names

OnRoot = Callable[[Any, tuple[Any, ...]], None]
MAX_ROOTS = 32
MAX_WITHDRAWALS = 200  # from Python 3.13, a class that has been changed a thousand times is slower for good
_HOOK_ATTRIBUTE = "_compiled_call_impl"
_CALLER = torch.nn.Module._wrapped_call_impl.__code__


class RootWatch:
    """Only the thread that makes it has roots."""

    def __init__(
        self,
        recorder: Recorder,
        stack: ExitStack,
        wrappers: WrapperProbe,
        on_error: OnError | None = None,
    ) -> None:
        self.on_call: OnRoot = lambda root, inputs: None
        self._recorder, self._wrappers, self._thread = recorder, wrappers, threading.get_ident()
        self._roots: WeakValueDictionary[int, Any] = WeakValueDictionary()  # a script may build one for each request
        self._followed: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._is_inside = self._is_discovering = self._is_shown = self._marks_forward = False
        self._marker: Range | None = None
        self._compiled_calls = self._withdrawals = 0
        self._lock: Any = threading.RLock()
        self._descriptor = ExitStack()
        on_error = on_error or recorder.on_error(Probe.MODEL_CALLS)
        self._watch = Watch(self._enter, on_error)
        self._hook = _Hook(self._watch)
        watch_compiled_calls(stack, self._enter_compiled, on_error)
        stack.callback(self._close)

    def modules(self) -> list[torch.nn.Module]:
        return [root for root in self._roots.values() if isinstance(root, torch.nn.Module)]

    def is_running(self) -> bool:
        return self._is_inside

    def discover(self, on: bool = True) -> None:
        with self._changing():
            self._is_discovering = on

    def follow(self, root: Any) -> None:
        """Keeps reporting this root's calls after discovery."""
        with self._changing():
            self._roots[id(root)] = self._followed[id(root)] = root

    @contextmanager
    def forward_ranges(self) -> Iterator[None]:
        with self._changing():
            self._marks_forward = True
        try:
            yield
        finally:
            with self._changing():
                self._marks_forward = False
            self._close_marker()

    def would_report(self) -> bool:
        return not self._is_inside and threading.get_ident() == self._thread

    def _enter(self, root: Any, inputs: tuple[Any, ...]) -> Leave | None:
        if not self.would_report() or is_being_traced():
            return None
        if self._is_discovering and len(self._roots) < MAX_ROOTS:
            self._roots.setdefault(id(root), root)
        self.on_call(root, inputs)
        self._is_inside = True
        if self._marks_forward:
            self._marker = Range(names.FORWARD).__enter__()
        return self._leave

    def _leave(self) -> None:
        self._is_inside = False
        self._close_marker()
        if not self._is_shown:
            with self._lock:
                self._show()

    def _close_marker(self) -> None:
        marker, self._marker = self._marker, None
        if marker:
            marker.__exit__()

    def _enter_compiled(self, context: Any) -> Leave:
        root = self._wrappers.root_of(context) if self.would_report() else None
        is_reported = root is not None and (self._is_discovering or id(root) in self._reported())
        leave_root = self._enter(root, ()) if is_reported else None
        with self._lock:
            self._compiled_calls += 1
            self._withdrawals += self._is_shown and self._is_discovering
            self._withdraw()
        return partial(self._leave_compiled, leave_root)

    def _leave_compiled(self, leave_root: Leave | None) -> None:
        if leave_root:
            leave_root()
        with self._lock:
            self._compiled_calls -= 1
            if not self._is_inside:  # or else that happens as the root returns
                self._show()

    def _reported(self) -> WeakValueDictionary[int, Any]:
        return self._roots if self._marks_forward else self._followed

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with nullcontext() if self._recorder.is_forked else self._lock:  # another thread may have held it at the fork
            self._withdraw()
            yield
            self._show()

    def _show(self) -> None:
        if self._is_shown or self._compiled_calls:
            return
        self._is_shown = True
        if self._is_discovering and self._withdrawals >= MAX_WITHDRAWALS:
            self._is_discovering = False
            self._recorder.warn(f"diag stopped looking for the model after {MAX_WITHDRAWALS} calls of compiled code.")
        if self._is_discovering:
            plain = vars(torch.nn.Module)["_call_impl"]
            replace(self._descriptor, torch.nn.Module, "_call_impl", _Discoverer(plain, self, self._hook))
            return
        for root in self._reported().values():
            if isinstance(root, torch.nn.Module) and vars(root).get(_HOOK_ATTRIBUTE) is None:
                vars(root)[_HOOK_ATTRIBUTE] = self._hook

    def _withdraw(self) -> None:
        if not self._is_shown:
            return
        self._is_shown = False
        self._descriptor.close()
        for root in self._reported().values():
            if vars(root).get(_HOOK_ATTRIBUTE) is self._hook:
                del vars(root)[_HOOK_ATTRIBUTE]

    def _close(self) -> None:
        self._watch.stop()
        with self._changing():
            self._is_discovering = self._marks_forward = False
            self._followed.clear()


class _Hook:
    """Runs a module for Module._wrapped_call_impl."""

    def __init__(self, watch: Watch) -> None:
        self._watch = watch

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = sys._getframe(1).f_locals["self"]  # not a stored one, since DataParallel's replicas share attributes
        leave = self._watch.enter(module, (*args, *kwargs.values()))
        try:
            return module._call_impl(*args, **kwargs)
        except BaseException as error:
            drop_own_frames(error)
            raise
        finally:
            if leave:
                self._watch.leave(leave)

    def __reduce__(self) -> tuple[Any, ...]:
        """For a module whose own __getstate__ keeps the attribute."""
        return type(None), ()


class _Discoverer:
    """Gives every reader torch's own method, except an outermost call of a module."""

    def __init__(self, plain: Any, roots: RootWatch, hook: _Hook) -> None:
        self._plain, self._roots, self._hook = plain, roots, hook

    def __get__(self, module: Any, kind: type | None = None) -> Any:
        if self._roots.would_report() and sys._getframe(1).f_code is _CALLER:
            return self._hook
        return self._plain.__get__(module, kind)


make_transparent(_Hook.__call__)
