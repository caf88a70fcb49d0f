"""A copy of a trace for Perfetto, with tracks for the causes of idle gaps and for the findings."""

import re
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import Any

import msgspec

from diag.analysis.breakdown.lanes import idle_causes
from diag.analysis.steps.typical import Steps
from diag.analysis.steps.windows import StepChoice
from diag.analysis.timeline.device_view import device_label, views
from diag.analysis.timeline.intervals import Intervals
from diag.export.nesting import nested, trimmed_lengths
from diag.export.trace_events import Event, events_of, span, write_events
from diag.results import Run
from diag.rules.evidence_spans import spans_by_code
from diag.trace.read import read_trace
from diag.trace.timeline import Timeline

_DETAILED_SPANS = 1000
_LEAD_S = 3600  # a trace's other events can come before the first that diag reads
_DIAG_PROCESS = 2**24  # above any real process id
_DEVICE_CATEGORIES = ("kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset")
_LISTED_FIRST = "Gpu"  # Perfetto ignores sort indices, and puts a process with just this name above the others
_CAUSE_NAMES = {"cuda_api": "CUDA calls", "unclassified": "host code", "unknown": "unknown cause"}
_BETWEEN_STEPS = "between traced steps (not counted)"


def write_annotated(trace: Path, run: Run, copy: Path) -> Path:
    timeline, header = read_trace(trace), dict[str, Any]()
    streams: set[tuple[object, object]] = set()
    # Perfetto reads times as floats. Far from zero those lose nanoseconds, events seem to overlap, and it drops them.
    zero_us = max(timeline.origin_ns // 10**9 - _LEAD_S, 0) * 10**6
    lengths = trimmed_lengths(_noting_streams(events_of(trace, {}), streams))

    def events() -> Iterator[Event]:
        gpus = {pid for pid, _ in streams}
        for event in nested(events_of(trace, header), lengths):
            is_name = event.get("ph") == "M" and event.get("name") in ("process_name", "thread_name")
            if not (is_name and str(event.get("pid")) in map(str, gpus)):  # torch calls a GPU "python" too
                yield event
        for pid, tid in streams:
            yield _named("process_name", _LISTED_FIRST, pid=pid)
            yield _named("thread_name", f"GPU {pid} stream", pid=pid, tid=tid)
        yield from _diags_tracks(timeline, run)

    write_events(copy, (_with_usable_ids(_from(zero_us, event)) for event in events()), header)
    return copy


def _noting_streams(events: Iterable[Event], streams: set[tuple[object, object]]) -> Iterator[Event]:
    for event in events:
        track = (event.get("pid"), event.get("tid"))
        if str(event.get("cat")).lower() in _DEVICE_CATEGORIES and all(isinstance(own, (int, str)) for own in track):
            streams.add(track)
        yield event


def _from(zero_us: int, event: Event) -> Event:
    time = event.get("ts")
    return (
        event | {"ts": max(time - zero_us, 0)}
        if zero_us and time and not isinstance(time, (str, list, dict))
        else event
    )


def _with_usable_ids(event: Event) -> Event:
    """Perfetto takes a negative or huge id for none, and then mixes that thread's events with another's."""
    return event | {key: event[key] % 2**31 for key in ("pid", "tid") if isinstance(event.get(key), int)}


def _named(what: str, name: str, **track: object) -> Event:
    return {"ph": "M", "name": what, **track, "args": {"name": name}}


def _diags_tracks(timeline: Timeline, run: Run) -> Iterator[Event]:
    found, tracks = views(timeline), count(1)
    yield _named("process_name", "diag", pid=_DIAG_PROCESS)
    for steps in (Steps.of(view, StepChoice()) for view in found):
        device, whole = device_label(steps.view, found), Intervals.of(*([edge] for edge in steps.view.extent))
        # In diag's own trace, the time between steps goes to other backends' turns and to untraced steps.
        counted = Intervals.of(steps.windows.start, steps.windows.end) if run.backend or run.timing else whole
        causes = {_CAUSE_NAMES.get(cause, cause): at & counted for cause, at in idle_causes(steps).items()}
        causes[_BETWEEN_STEPS] = whole - counted
        yield from _track(timeline, next(tracks), f"idle gaps by cause{device}", causes)
        is_this_run = run.timing or re.search(rf"{device}\b", run.name)  # a live run has one for all its devices
        places = spans_by_code(run.findings, steps)
        for finding in run.findings if is_this_run else ():
            at, name = places.get(finding.code, whole) & counted, f"finding: {finding.code}{device}"
            yield from _track(timeline, next(tracks), name, {finding.code: at}, msgspec.to_builtins(finding))


def _track(
    timeline: Timeline, track: int, title: str, spans: dict[str, Intervals], details: Event | None = None
) -> Iterator[Event]:
    """The details go with the first few spans, since there may be a million."""
    yield _named("thread_name", title, pid=_DIAG_PROCESS, tid=track)
    for name, at in spans.items():
        for number, edges in enumerate(zip(at.starts.tolist(), at.ends.tolist(), strict=True)):
            own = span(timeline, name, "diag", _DIAG_PROCESS, track, *edges)
            yield own | {"args": details} if details and number < _DETAILED_SPANS else own
