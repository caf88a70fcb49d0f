"""A server's steps and requests. A thread works in spans, and between them it is idle."""

import math
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import CodeType
from typing import Protocol

from diag.evidence import AROUND_THE_MODEL
from diag.job_evidence import LATENCY_BASE, Pulse, RequestLog
from diag.recording.hooks.functions import Call
from diag.recording.hooks.patching import Leave
from diag.recording.instruments.call_kinds import DECODE
from diag.recording.observers.other_threads import stack_of

MODEL = "model"  # the kind of a step that is neither prefill nor decode
PREPROCESSING, POSTPROCESSING = AROUND_THE_MODEL
_BATCHED_SHARE = 0.1  # of a loop's turns call the model for more than one input


class Steps(Protocol):
    pulse: Pulse

    def begin_step(self) -> None: ...

    def end_request_step(self, kind: str, is_extra: bool, has_overlapped: bool) -> None: ...

    def drop_step(self, thread: int) -> None: ...

    def measure_again(self) -> None: ...

    def disturbances(self) -> int:
        """A number that changes whenever diag's tracing holds requests up."""


@dataclass
class _Request:
    began_s: float
    disturbances: int
    model_calls_before: int
    inputs: int = 0  # calls of the model, except decode steps
    first_token_us: float | None = None


@dataclass
class _Span:
    request: _Request
    spans_before: int  # how many had begun when this one's step did; -1 if another was under way
    kind: str | None = None
    is_dropped: bool = False


@dataclass
class _Turn:
    """Of a server's own loop."""

    thread: weakref.ref[threading.Thread]
    ident: int
    loop: CodeType | None
    span: _Span


class _ThreadState(threading.local):
    span: _Span | None = None


class Serving:
    def __init__(self, steps: Steps) -> None:
        self.log, self._steps = RequestLog(), steps
        self._thread, self._lock = _ThreadState(), threading.RLock()
        self._spans_begun = self._working = self._requests = self._model_calls = self._batched_turns = 0
        self._changed_s: float | None = None
        self._turns: dict[int, _Turn] = {}
        self._disturbances = steps.disturbances()

    def mark_by(self, words: str, requests_so_far: int) -> None:
        """Until now, each call of the model may have stood in for a request."""
        log, was_model_call = self.log, self.log.is_model_call
        log.marked_by, log.is_model_call, log.count = words, False, requests_so_far
        if was_model_call:
            log.latencies, log.busy_us, log.idle_us, log.overlapped_steps = {}, 0, 0, 0
            self._steps.measure_again()

    def is_working(self) -> bool:
        """On this thread."""
        if (span := self._thread.span) and span.is_dropped:
            self._thread.span = None
        return self._thread.span is not None

    def has_requests(self) -> bool:
        return self._requests > 0

    def handler_call(self, is_request: bool = True) -> Call | None:
        """One that runs inside another is a part of that one."""
        return None if self.is_working() else _HandlerCall(self, is_request)

    def on_model_call(self, kind: str, begins_a_step: bool) -> None:
        span = self._thread.span
        assert span
        request = span.request
        self._model_calls += 1
        request.inputs += kind != DECODE
        if kind == DECODE and request.inputs and request.first_token_us is None:
            request.first_token_us = (time.perf_counter() - request.began_s) * 1e6
        if span.kind and (begins_a_step or kind == DECODE):
            self._end_step(span)
            self._begin_step(span)
            span.kind = None
        span.kind = span.kind or kind

    def lone_model_call(self, kind: str, is_request: bool) -> Leave:
        """With no request around it that diag knows of."""
        request = self.new_request() if is_request else _Request(time.perf_counter(), 0, 0)
        self.begin_span(request)
        self.on_model_call(kind, True)

        def leave() -> None:
            self.end_span()
            if is_request:
                self.end_request(request, is_counted=self.log.is_model_call)

        return leave

    def on_wait(self, loop: CodeType | None) -> Callable[[], None]:
        """The server's own loop asks for more work. Returns what to call if it gets some.

        `loop` is the function that the loop is in, unless that is a coroutine.
        """
        if self.is_working() and (span := self._thread.span):
            self._turns.pop(id(span), None)
            self.end_span()
            self.end_request(span.request, is_counted=span.kind is not None)
            self._batched_turns += span.request.inputs > 1
            self.log.is_batched = self._batched_turns > _BATCHED_SHARE * self.log.count
        return partial(self._begin_turn, loop)

    def _begin_turn(self, loop: CodeType | None) -> None:
        self.drop_last_turns()
        if not self.is_working():
            span = self.begin_span(self.new_request())
            self._turns[id(span)] = _Turn(weakref.ref(threading.current_thread()), threading.get_ident(), loop, span)

    def drop_last_turns(self, looks_at_stacks: bool = False) -> None:
        """A loop that has ended never waits again, so nothing else ends its last turn."""
        for turn in list(self._turns.values()):
            has_left = looks_at_stacks and turn.loop and all(code is not turn.loop for code, _ in stack_of(turn.ident))
            if (has_left or not is_alive(turn.thread)) and self._turns.pop(id(turn.span), None) is turn:
                turn.span.is_dropped = True
                self.end_request(turn.span.request, is_counted=False)
                self._note_working(-1, is_known=False)
                self._steps.drop_step(turn.ident)

    def new_request(self) -> _Request:
        with self._lock:
            self._requests += 1
            self.log.most_at_once = max(self.log.most_at_once, self._requests)
        return _Request(time.perf_counter(), self._steps.disturbances(), self._model_calls)

    def end_request(self, request: _Request, is_counted: bool) -> None:
        latency_us, log = (time.perf_counter() - request.began_s) * 1e6, self.log
        with self._lock:
            self._requests -= 1
            log.count += is_counted
            if is_counted and request.disturbances == self._steps.disturbances():
                _count_in(log.latencies, latency_us)
                if request.first_token_us:
                    _count_in(log.first_tokens, request.first_token_us)

    def begin_span(self, request: _Request) -> _Span:
        self._note_working(+1)
        self._thread.span = span = _Span(request, 0)
        self._begin_step(span)
        return span

    def end_span(self) -> None:
        span, self._thread.span = self._thread.span, None
        if span:
            try:
                self._end_step(span)
            finally:
                self._note_working(-1)

    def _begin_step(self, span: _Span) -> None:
        span.spans_before = self._spans_begun if self._working == 1 else -1
        self._steps.begin_step()

    def _end_step(self, span: _Span) -> None:
        without_model = POSTPROCESSING if self._model_calls > span.request.model_calls_before else PREPROCESSING
        kind = span.kind or (without_model if self._model_calls else MODEL)
        self._steps.end_request_step(kind, kind == without_model, has_overlapped=span.spans_before != self._spans_begun)

    def _note_working(self, change: int, is_known: bool = True) -> None:
        """Time in which several threads work counts once."""
        with self._lock:
            now_s, disturbances = time.perf_counter(), self._steps.disturbances()
            if is_known and self._changed_s is not None and disturbances == self._disturbances:
                spent_us = (now_s - self._changed_s) * 1e6
                self.log.busy_us += spent_us * bool(self._working)
                self.log.idle_us += spent_us * (not self._working)
            self._changed_s, self._disturbances = now_s, disturbances
            self._spans_begun += change > 0
            self._steps.pulse.requests_in_work = self._working = self._working + change


class _HandlerCall(Call):
    def __init__(self, serving: Serving, is_request: bool) -> None:
        self._serving, self._is_request, self._has_span = serving, is_request, False
        self._request = serving.new_request() if is_request else _Request(time.perf_counter(), 0, 0)
        self.resumed()

    def suspended(self) -> None:
        if self._has_span:
            self._has_span = False
            self._serving.end_span()

    def resumed(self) -> None:
        if not self._serving.is_working():
            self._has_span = True
            self._serving.begin_span(self._request)

    def ended(self, has_failed: bool) -> None:
        self.suspended()
        if self._is_request:
            self._serving.end_request(self._request, is_counted=True)


class Wait(Call):
    def __init__(self, on_work: Callable[[], None], has_work: Callable[[], bool]) -> None:
        self._on_work, self._has_work = on_work, has_work

    def ended(self, has_failed: bool) -> None:
        if not has_failed and self._has_work():  # a timeout brings none
            self._on_work()


def is_alive(thread: weakref.ref[threading.Thread]) -> bool:
    return (living := thread()) is not None and living.is_alive()


def _count_in(histogram: dict[int, int], us: float) -> None:
    place = round(math.log(max(us, 1), LATENCY_BASE))
    histogram[place] = histogram.get(place, 0) + 1
