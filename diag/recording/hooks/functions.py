"""Watches one Python function, whoever holds it: a web framework's route table, a closure, or another module's name.

The function keeps its identity, and gets code that calls a copy of itself. That code stays when the watch ends.
"""

import gc
import inspect
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from types import CodeType, FrameType, FunctionType, SimpleNamespace, coroutine
from typing import Any, cast
from weakref import WeakSet

from torch.compiler import is_dynamo_compiling

from diag.recording.hooks.patching import Leave, OnError, Watch, make_transparent, watch_calls

_RELAY = """
def outer({cells}):
    {prefix}def relay(*args, _diag_call, **kwargs):
        if False:
            [{cells}]
        try:
            return ({waiting}_diag_call(*args, **kwargs))
        except BaseException as error:
            error.__traceback__ = error.__traceback__.tb_next
            raise
    return relay
"""


_COPIES: WeakSet[FunctionType] = WeakSet()


class Call:
    """One call of the watched function. Only a coroutine or a generator is suspended and resumed."""

    def suspended(self) -> None:
        pass

    def resumed(self) -> None:
        pass

    def ended(self, has_failed: bool) -> None:
        pass


def function_of(frame: FrameType) -> FunctionType | None:
    """The one that this frame is a call of. None for one that is watched already, or is an asynchronous generator."""
    code = frame.f_code
    if code.co_flags & inspect.CO_ASYNC_GENERATOR or not code.co_flags & inspect.CO_OPTIMIZED:
        return None
    # By name first: that is far quicker, and gc.freeze() hides a function from the collector.
    found = next((each for each in _named_in_module(frame) if _is_called_in(frame, each)), None)
    found = found or next((each for each in gc.get_referrers(code) if _is_called_in(frame, each)), None)
    return None if found in _COPIES else found


def _named_in_module(frame: FrameType) -> Iterator[FunctionType]:
    classes = [each for each in list(frame.f_globals.values()) if issubclass(type(each), type)]
    for namespace in (frame.f_globals, *map(vars, classes)):
        found = namespace.get(frame.f_code.co_name)
        while type(found) is FunctionType:
            yield found
            found = vars(found).get("__wrapped__")


def _is_called_in(frame: FrameType, function: object) -> bool:
    """All the wrappers that one decorator makes have the same code. Only their closures differ."""
    if type(function) is not FunctionType or function.__code__ is not frame.f_code:
        return False
    cells = zip(frame.f_code.co_freevars, function.__closure__ or (), strict=True)
    with suppress(KeyError, ValueError):  # a cell may be empty
        return all(frame.f_locals[name] is cell.cell_contents for name, cell in cells)
    return True


def watch_function(stack: ExitStack, function: Any, on_call: Callable[..., Call | None], on_error: OnError) -> None:
    """`on_call` gets the arguments. It cannot change the call or make it fail. The stack keeps no closure alive."""
    code, watch = function.__code__, Watch(cast(Any, on_call), on_error)
    stack.callback(watch.stop)
    copy = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, function.__closure__)
    for name in ("__kwdefaults__", "__qualname__", "__module__", "__doc__", "__annotations__"):
        setattr(copy, name, getattr(function, name))
    vars(copy).update(vars(function))
    _COPIES.add(copy)
    watched = SimpleNamespace(call=copy)
    if code.co_flags & (inspect.CO_COROUTINE | inspect.CO_GENERATOR):
        watched.call = _starter(watch, copy)
    else:
        watch_calls(ExitStack(), watched, "call", partial(_around_plain_call, watch), on_error)
    if not hasattr(function, "__wrapped__"):  # getfullargspec() looks for this, and unwraps nothing
        function.__signature__ = inspect.signature(function)
    function.__wrapped__ = copy  # where inspect finds the source
    function.__kwdefaults__ = {**(function.__kwdefaults__ or {}), "_diag_call": watched.call}
    function.__code__ = _relay_for(code)


def _relay_for(code: CodeType) -> CodeType:
    """Of the same kind, and with as many free variables, or Python would refuse it."""
    is_coroutine, is_generator = code.co_flags & inspect.CO_COROUTINE, code.co_flags & inspect.CO_GENERATOR
    source = _RELAY.format(
        cells=", ".join(f"cell_{number}" for number in range(len(code.co_freevars))),
        prefix="async " if is_coroutine else "",
        waiting="await " if is_coroutine else "yield from " if is_generator else "",
    )
    scope: dict[str, Any] = {}
    exec(source, scope)
    relay = scope["outer"](*code.co_freevars)
    flags = relay.__code__.co_flags | code.co_flags & inspect.CO_ITERABLE_COROUTINE
    relay.__code__ = relay.__code__.replace(co_name=code.co_name, co_flags=flags)
    make_transparent(relay)
    return relay.__code__


def _starter(watch: Watch, function: Callable[..., Any]) -> Callable[..., Any]:
    def start(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs) if is_dynamo_compiling() else _drive(watch, function, *args, **kwargs)

    make_transparent(start)
    return start


def _around_plain_call(watch: Any, /, *args: Any, **kwargs: Any) -> Leave | None:
    call, handled = watch.enter(*args, **kwargs), id(sys.exc_info()[1])
    return (lambda: call.ended(has_failed=id(sys.exc_info()[1]) != handled)) if call else None


def _drive(watch: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
    """What `await` does, with a word to the observer on each side of a suspension."""
    call, has_failed = None, True
    try:
        running = function(*args, **kwargs)
        call = watch and watch.enter(*args, **kwargs)
        del args, kwargs  # the function may let go of its arguments
        advance, values = running.send, list[Any]([None])
        while True:
            try:
                values = [advance(values.pop())]
            except StopIteration as stop:
                has_failed = False
                return stop.value
            if call:
                watch.leave(call.suspended)
            try:
                advance, values = running.send, [(yield values.pop())]
            except GeneratorExit:
                running.close()
                raise
            except BaseException as error:
                advance, values = (
                    running.throw,
                    [error.with_traceback(error.__traceback__ and error.__traceback__.tb_next)],
                )
            if call:
                watch.leave(call.resumed)
    except BaseException as error:
        error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
        raise
    finally:
        if call:
            watch.leave(partial(call.ended, has_failed))


coroutine(_drive)  # marks it in place, so that it can be awaited
make_transparent(_drive)
