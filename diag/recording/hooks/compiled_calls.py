"""Hears of each call of compiled code, through the list of hooks that Dynamo's contexts keep for themselves."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch

from diag.recording.hooks.imports import when_imported
from diag.recording.hooks.patching import Leave, OnError, Watch, watch_calls
from diag.recording.hooks.torch_internals import instances_of


def add_hook(context: Any, hook: Callable[[], Leave]) -> None:
    """A new list each time: torch may be walking the old one."""
    context.enter_exit_hooks = [*context.enter_exit_hooks, hook]


def remove_hook(context: Any, hook: Callable[[], Leave]) -> None:
    context.enter_exit_hooks = [other for other in context.enter_exit_hooks if other is not hook]


def watch_compiled_calls(stack: ExitStack, on_call: Callable[[Any], Leave], on_error: OnError) -> None:
    """`on_call` gets Dynamo's context, before any guard is checked and anything is compiled."""
    watch = Watch(on_call, on_error)
    hooks: WeakKeyDictionary[Any, Callable[[], Leave]] = WeakKeyDictionary()

    def enter(context: Callable[[], Any]) -> Leave:
        return partial(watch.leave, watch.enter(context()) or _nothing)

    def add(context: Any, *_: object, **__: object) -> None:
        if context not in hooks:
            hooks[context] = partial(enter, ref(context))
            add_hook(context, hooks[context])

    def install() -> None:
        try:
            kind = torch._dynamo.eval_frame._TorchDynamoContext
            watch_calls(stack, kind, "__call__", add, on_error)
            for context in instances_of(kind):
                if not isinstance(context, torch._dynamo.eval_frame.DisableContext):
                    add(context)
        except Exception as error:
            on_error(error)

    def remove() -> None:
        watch.stop()
        for context, hook in list(hooks.items()):
            remove_hook(context, hook)

    stack.callback(remove)
    when_imported(stack, "torch._dynamo", install)


def _nothing() -> None:
    pass
