"""Tells a server from a loop, and finds what marks its requests.

Either a framework calls a handler of the user's, from an event loop, a pool or a new thread. Or the server's own loop
blocks on a queue or a socket. Both are only guesses until the handler is called again, or the loop waits again.
"""

import asyncio
import inspect
import multiprocessing.connection
import multiprocessing.queues
import os
import queue
import socket
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures.thread import _WorkItem
from contextlib import ExitStack
from functools import partial
from itertools import takewhile
from types import CodeType, FrameType
from typing import Any, NamedTuple

from diag.evidence import Location
from diag.recording import locations
from diag.recording.hooks.functions import Call, function_of, watch_function
from diag.recording.hooks.patching import Leave, OnError
from diag.recording.instruments.call_kinds import DECODE
from diag.recording.observers.other_threads import stacks_now
from diag.recording.schedule.runner import STEP
from diag.recording.script.serving import Serving, Wait, is_alive

MAX_LOOKS, MAX_HANDLER_SEARCHES = 300, 24  # so that a loop soon pays nothing
_MAX_EARLY_CALLS = 64
_SURE_WAITS, _SURE_THREAD_CHANGES, _SURE_MISSES = 2, 4, 2
_WAITS = (
    queue.Queue.get,
    asyncio.Queue.get,
    multiprocessing.queues.Queue.get,
    multiprocessing.queues.SimpleQueue.get,
    multiprocessing.connection.Connection.recv,
    socket.socket.accept,
    threading.Event.wait,
)
_PART_OF_A_STEP = ("torch/utils/data/dataloader.py", "torch/nn/modules/module.py")  # what waits in these is not idle
_DECORATORS = ("decorate_context", "decorate_autocast")
_ASYNCIO = os.path.dirname(asyncio.__file__)
_POOL, _THREAD = _WorkItem.run.__code__, threading.Thread.run.__code__


class _Waited(NamedTuple):
    """A wait that brought work."""

    stack: list[CodeType]
    place: str
    at: Location
    was_idle: bool


class _ThreadState(threading.local):
    runs_the_model = False
    waited_in: _Waited | None = None


class RequestSearch:
    def __init__(self, serve: Callable[[], Serving | None], on_error: OnError) -> None:
        """`serve` makes the process a server from then on, unless it trains."""
        self.named: CodeType | None = None  # the function that --step names. Only its calls are requests
        self._stack, self._serve, self._on_error = ExitStack(), serve, on_error
        self._serving: Serving | None = None
        self._thread, self._looks_left = _ThreadState(), MAX_LOOKS
        self._handlers, self._searches_left = set[CodeType](), MAX_HANDLER_SEARCHES
        self._loops: dict[CodeType, CodeType | None] = {}  # by the function that waits, the one that holds the loop
        self._waits = Counter[CodeType]()  # by the function that waits
        self._context: tuple[object, ...] = ()
        self._callers: list[
            weakref.ref[threading.Thread]
        ] = []  # of the latest calls, where each was not the one before
        self._early_calls: list[tuple[set[CodeType], int]] = []  # each with its stack, and its turn of any loop
        self._turn = self._misses = 0
        self._under_way: set[int] = set()  # handlers' frames that began before the watch, and have been counted
        self._is_part = False
        self._is_watching_waits = False

    def close(self) -> None:
        self._stack.close()

    def note_early_call(self, kind: str, about_to_run: Iterable[CodeType] = ()) -> None:
        """Before diag knows the handler. They still count as requests."""
        is_unmarked = not self._serving or self._serving.log.is_model_call
        if kind != DECODE and is_unmarked and len(self._early_calls) < _MAX_EARLY_CALLS and self._is_new_request():
            self._turn += not self._is_watching_waits
            self._early_calls.append(({*(frame.f_code for frame in _frames()), *about_to_run}, self._turn))

    def look(self) -> None:
        """In a call of the model or the named function, outside any request."""
        self._thread.runs_the_model, thread = True, weakref.ref(threading.current_thread())
        if not self._is_watching_waits:
            self._is_watching_waits = True
            for wait in _WAITS:
                watch_function(self._stack, wait, self._on_wait, self._on_error)
        if thread not in self._callers[-1:]:
            self._callers = [*self._callers[-_SURE_THREAD_CHANGES:], thread]
        context = (
            thread,
            weakref.ref(task) if (task := asyncio._get_running_loop() and asyncio.current_task()) else None,
        )
        before, self._context = self._context, context
        waited_in, self._thread.waited_in = self._thread.waited_in, None
        if self._looks_left > 0 and (context != before or waited_in or self._serving):
            self._looks_left -= 1
            self._examine(_frames(), waited_in, is_same_task=context == before)

    def on_lone_call(self, serving: Serving, kind: str) -> Leave | None:
        """A server calls its model outside any request that diag knows of."""
        log = serving.log
        if not (self.named or log.marked_by):
            log.marked_by, log.is_model_call = "one call of the model", True
        if not (self.named or log.is_model_call) and any(frame.f_code in self._handlers for frame in _frames()):
            log.count += self._is_new_request()  # this one began before its handler was watched
            return None
        return serving.lone_model_call(kind, is_request=log.is_model_call)

    def _is_new_request(self) -> bool:
        """One request may call the model many times."""
        frames = {id(frame) for frame in _frames() if frame.f_code in self._handlers}
        is_new = not (frames and frames <= self._under_way) or bool(self._waits or self._misses > 1)
        self._under_way |= frames if len(self._under_way) < _MAX_EARLY_CALLS else set()
        return is_new

    def _examine(self, frames: list[FrameType], waited_in: _Waited | None, is_same_task: bool) -> None:
        codes = [frame.f_code for frame in frames]
        if waited_in and (is_same_task or not any(map(_is_coroutine, codes))):
            waiting, place, at, was_idle = waited_in
            shared = sum(1 for _ in takewhile(lambda pair: pair[0] is pair[1], zip(waiting, codes, strict=False)))
            is_own_loop = any(map(_is_users, waiting[max(shared - 1, 0) :])) or any(map(_is_coroutine, codes))
            if not is_own_loop and (handlers := [frame for frame in frames[shared:] if _is_users(frame.f_code)]):
                self._misses += not (self._serving and self._serving.log.marked_by)
                if self._misses <= _SURE_MISSES or not was_idle:
                    return self._try_handler(handlers[0])
                self._is_part = True  # the function is made anew each time, as a stream's generator often is
            if not is_own_loop and self.named and not self._serving:  # the library calls the named function itself
                return self._begin("", set())
            if is_own_loop or was_idle:
                self._waits[waiting[-1]] += 1
                self._loops[waiting[-1]] = None if any(map(_is_coroutine, codes)) else codes[max(shared - 1, 0)]
                if self._waits[waiting[-1]] >= _SURE_WAITS:
                    self._handlers -= set(codes)  # none of these marks the requests
                    self._begin(f"one turn of the loop that waits at {place}", set(waiting[:shared]), by_turns=True)
                    if self._serving and is_own_loop and not self.named:
                        self._serving.log.waits_at = at
                return None
        if handler := self._dispatched(frames):
            self._is_part |= _POOL in codes and _has_event_loop()
            self._try_handler(handler)
        is_in_pool = _POOL in codes and not any(map(_is_users, codes)) and (self.named or not handler)
        if len(self._callers) > _SURE_THREAD_CHANGES or is_in_pool:
            self._serving = self._serving or self._serve()
        return None

    def _dispatched(self, frames: list[FrameType]) -> FrameType | None:
        """The call that an event loop, a pool or a new thread made for this request."""
        codes = [frame.f_code for frame in frames]
        if coroutines := [n for n, code in enumerate(codes) if _is_coroutine(code)]:
            inside, otherwise = frames[coroutines[0] :], frames[coroutines[-1]]
        elif _POOL in codes or _THREAD in codes:
            inside = frames[codes.index(_POOL if _POOL in codes else _THREAD) + 1 :]
            is_called_by_library = any(_is_users(frame.f_code) for frame in inside) and not _is_users(inside[0].f_code)
            if not (_POOL in codes or is_called_by_library) and all(map(is_alive, self._callers)):
                return None  # a thread's own target may be a worker's endless loop
            otherwise = next((frame for frame in inside if not locations.is_torch(frame.f_code.co_filename)), None)  # type: ignore[assignment]
        else:
            return None
        watchable = (frame for frame in inside if not frame.f_code.co_flags & inspect.CO_ASYNC_GENERATOR)
        return next((frame for frame in watchable if _is_users(frame.f_code)), otherwise)

    def _try_handler(self, frame: FrameType) -> None:
        code = frame.f_code
        may_be_another = bool(code.co_freevars) or code not in self._handlers  # closures share their code
        if code is not self.named and may_be_another and self._searches_left:
            self._handlers.add(code)
            self._under_way.add(id(frame))
            self._searches_left -= 1
            if function := function_of(frame):
                name = function.__qualname__.replace(".<locals>", "")
                watch_function(self._stack, function, partial(self._on_handler, code, name), self._on_error)

    def _on_handler(self, code: CodeType, name: str, /, *args: Any, **kwargs: Any) -> Call | None:
        if not (self._serving and self._serving.log.marked_by) or self._serving.log.is_model_call:
            self._begin(f"one call of {name}()", {code, *_callers_code()})
        is_around_named = self.named and any({self.named, code} <= codes for codes, _ in self._early_calls)
        return self._serving.handler_call(not self.named) if self._serving and not is_around_named else None

    def look_at_named(self, is_surely_a_server: bool) -> None:
        """As the named function is called."""
        assert self.named
        if is_surely_a_server or _is_coroutine(self.named):
            return self._begin("", set())
        self.look()
        if self._serving:
            return self._begin("", set())
        return self.note_early_call(STEP, {self.named})

    def _begin(self, marked_by: str, around: set[CodeType], by_turns: bool = False) -> None:
        if self.named:
            marked_by, around = f"one call of {locations.function_name(self.named)}()", {self.named}
        self._serving = self._serving or self._serve()
        if (serving := self._serving) and (not serving.log.marked_by or serving.log.is_model_call):
            serving.log.is_part = self._is_part and not self.named
            turns = [turn for codes, turn in self._early_calls if around <= codes]
            serving.mark_by(marked_by, len(set(turns) if by_turns and not self.named else turns))

    def _on_wait(self, waiting_on: Any, /, block: object = True, *_: Any, **__: Any) -> Call | None:
        is_event = isinstance(waiting_on, threading.Event)
        blocks = waiting_on.getblocking() if isinstance(waiting_on, socket.socket) else block or is_event
        if not (self._thread.runs_the_model and blocks):
            return None
        caller = sys._getframe(1)
        while locations.is_observer(caller.f_code.co_filename) and caller.f_back:
            caller = caller.f_back
        if is_event and locations.is_standard(caller.f_code.co_filename):  # as for a thread's start or a pool's result
            return None
        has_work = waiting_on.is_set if is_event else lambda: True
        if self._serving and self._waits[caller.f_code] >= _SURE_WAITS:
            return None if self.named else Wait(self._serving.on_wait(self._loops[caller.f_code]), has_work)
        if self._looks_left > 0 and not (self._serving and self._serving.is_working()):
            self._looks_left -= 1
            codes = [frame.f_code for frame in _frames()]
            if not any(code.co_filename.endswith(_PART_OF_A_STEP) for code in codes):
                at = locations.locate(locations.users_stack())
                place = f"{os.path.basename(at.file or caller.f_code.co_filename)}:{at.line or caller.f_lineno}"
                # A library's server has already waited in select() by the time that it accepts.
                waited = _Waited(codes, place, at, was_idle=not isinstance(waiting_on, socket.socket))
                return Wait(partial(self._note_wait, waited), has_work)
        return None

    def _note_wait(self, waited: _Waited) -> None:
        self._thread.waited_in, self._turn = waited, self._turn + 1


def _frames() -> list[FrameType]:
    """Outermost first, without diag's own, and without torch's decorators for the grad mode and autocast."""
    frames = locations.frames_from(sys._getframe(1))[::-1]
    return [f for f in frames if not (locations.is_diags(f.f_code.co_filename) or f.f_code.co_name in _DECORATORS)]


def _callers_code() -> list[CodeType]:
    """It tells a request from the server's own warm-up, which may call the same function."""
    return [frame.f_code for frame in _frames()[-1:]]


def _has_event_loop() -> bool:
    return any(code.co_filename.startswith(_ASYNCIO) for stack in stacks_now().values() for code, _ in stack)


def _is_users(code: CodeType) -> bool:
    return locations.is_users(code.co_filename)


def _is_coroutine(code: CodeType) -> bool:
    return bool(code.co_flags & inspect.CO_COROUTINE)
