"""Copies of a run's traces for other viewers. The originals are never changed."""

import gzip
import re
from collections.abc import Iterable, Iterator
from itertools import count, islice
from pathlib import Path
from typing import Any

import msgspec

from diag import store
from diag.analysis.breakdown.lanes import idle_causes
from diag.analysis.steps.typical import Steps
from diag.analysis.steps.windows import StepChoice
from diag.analysis.timeline.device_view import device_label, views
from diag.analysis.timeline.intervals import Intervals
from diag.errors import DiagError
from diag.export.nesting import Event, nested, trimmed_lengths
from diag.results import Results, Run
from diag.rules.evidence_spans import spans_by_code
from diag.trace import names
from diag.trace.byte_stream import ByteStream
from diag.trace.jsonstream import EventStream
from diag.trace.names import Kind, OpKind
from diag.trace.read import read_trace, trace_format
from diag.trace.timeline import Timeline

_CATEGORIES = {
    Kind.OPERATOR: "cpu_op",
    Kind.ANNOTATION: "user_annotation",
    Kind.API: "cuda_runtime",
    Kind.PYTHON: "python_function",
    Kind.OVERHEAD: "overhead",
}
_DETAILED_SPANS = 1000
_DIAG_PROCESS = 2**24  # above any real process id


def write_for_tensorboard(folder: Path, results: Results, logdir: Path) -> None:
    """Gives torch-tb-profiler a run for each backend."""
    ranks = all(run.rank is not None for run in results.runs) and results.command != "compare"
    used: set[Path] = set()
    file_names = store.distinct_slugs(run.name.replace(".", "_") for run in results.runs)
    for run, name in zip(results.runs, file_names, strict=True):
        trace = folder / (run.trace or "")
        if not trace.is_file() or (results.command != "compare" and trace in used):
            continue
        copy = logdir / ("ranks" if ranks else name) / f"{name}.pt.trace.json.gz"
        used.add(trace)
        if not copy.exists():
            header: dict[str, Any] = {"schemaVersion": 1}
            _write(copy, _for_plugin(_events(trace, header)), header)


def _for_plugin(events: Iterable[Event]) -> Iterator[Event]:
    """torch-tb-profiler knows only the category names of 2022, and without them gives operators no GPU time."""
    steps = count(1)
    for event in events:
        category, name = event.get("cat"), str(event.get("name"))
        if category == "gpu_user_annotation" or name.startswith((names.BACKEND_PREFIX, names.PHASE_PREFIX)):
            continue
        if name == names.STEP:
            event |= {"name": f"{names.PROFILER_STEP_PREFIX}{next(steps)}", "cat": "user_annotation"}
        elif category in ("cuda_runtime", "cuda_driver"):
            event["cat"] = "runtime"
        elif category == "user_annotation" and not name.startswith((names.PROFILER_STEP_PREFIX, "nccl:", "gloo:")):
            event["cat"] = "cpu_op"
        yield event


def write_annotated(folder: Path, run: Run, copy: Path) -> Path:
    """The trace, with one more process: the causes of the idle gaps, and the findings."""
    trace, header = folder / str(run.trace), {}  # type: ignore[var-annotated]
    timeline = read_trace(trace)
    found = views(timeline)

    def events() -> Iterator[Event]:
        yield from nested(_events(trace, header), trimmed_lengths(_events(trace, {})))
        yield {"ph": "M", "name": "process_name", "pid": _DIAG_PROCESS, "args": {"name": "diag"}}
        for gpu in {device.index for device in timeline.devices}:  # torch calls these "python" too
            yield {"ph": "M", "name": "process_name", "pid": gpu, "args": {"name": "GPU"}}
        tracks = count(1)
        for steps in (Steps.of(view, StepChoice()) for view in found):
            device = device_label(steps.view, found)
            yield from _track(timeline, next(tracks), f"idle gaps by cause{device}", idle_causes(steps))
            is_this_run = run.timing or re.search(rf"{device}\b", run.name)  # a live run has one for all its devices
            places = spans_by_code(run.findings, steps)
            for finding in run.findings if is_this_run else ():
                at = places.get(finding.code) or Intervals.of(*([edge] for edge in steps.view.extent))
                name = f"finding: {finding.code}{device}"
                yield from _track(timeline, next(tracks), name, {finding.code: at}, msgspec.to_builtins(finding))

    _write(copy, events(), header)
    return copy


def _track(
    timeline: Timeline, track: int, title: str, spans: dict[str, Intervals], details: Event | None = None
) -> Iterator[Event]:
    """The details go with the first few spans, since there may be a million."""
    yield {"ph": "M", "name": "thread_name", "pid": _DIAG_PROCESS, "tid": track, "args": {"name": title}}
    for name, at in spans.items():
        for number, edges in enumerate(zip(at.starts.tolist(), at.ends.tolist(), strict=True)):
            span = _span(timeline, name, "diag", _DIAG_PROCESS, track, *edges)
            yield span | {"args": details} if details and number < _DETAILED_SPANS else span


def _span(timeline: Timeline, name: str, category: str, pid: int, tid: int, start: int, end: int) -> Event:
    times = {"ts": (start + timeline.origin_ns) / 1e3, "dur": (end - start) / 1e3}
    return {"ph": "X", "cat": category, "name": name, "pid": pid, "tid": tid, **times}


def _events(trace: Path, header: dict[str, Any]) -> Iterator[Event]:
    """`header` is filled in once the events have been read."""
    if trace_format(trace) != "json":
        yield from _timeline_events(read_trace(trace))
        return
    stream = EventStream(ByteStream(trace), msgspec.json.Decoder(list[Event]).decode)
    for batch in stream:
        yield from batch
    header.update(stream.header)


def _timeline_events(timeline: Timeline) -> Iterator[Event]:
    host, ops, arrows = timeline.host, timeline.ops, count(1)
    columns = (host.name, host.kind, host.thread, host.start, host.end)
    for index, (name, kind, thread, start, end) in enumerate(
        zip(*(column.tolist() for column in columns), strict=True)
    ):
        span = _span(
            timeline,
            timeline.names[name],
            _CATEGORIES[kind],
            int(timeline.thread_process[thread]),
            thread + 1,
            start,
            end,
        )
        yield span | {"args": {"correlation": index} if kind == Kind.API else {}}
    for device, stream in set(zip(ops.device.tolist(), ops.stream.tolist(), strict=True)):
        yield {
            "ph": "M",
            "name": "thread_name",
            "pid": timeline.devices[device].index,
            "tid": stream,
            "args": {"name": "stream"},
        }
    op_columns = (ops.name, ops.kind, ops.device, ops.stream, ops.launch, ops.start, ops.end)
    for name, kind, device, stream, launch, start, end in zip(*(column.tolist() for column in op_columns), strict=True):
        gpu = timeline.devices[device].index or 0
        span = _span(
            timeline, timeline.names[name], "gpu_memcpy" if kind == OpKind.MEMORY else "kernel", gpu, stream, start, end
        )
        yield span | {"args": {"correlation": launch, "device": gpu, "stream": stream}}
        if launch >= 0:  # the arrow from the launch to the kernel
            thread, arrow = int(host.thread[launch]), {"cat": "ac2g", "name": "ac2g", "id": next(arrows)}
            origin = {"pid": int(timeline.thread_process[thread]), "tid": thread + 1}
            yield arrow | origin | {"ph": "s", "ts": (int(host.start[launch]) + timeline.origin_ns) / 1e3}
            yield arrow | {"ph": "f", "bp": "e", "pid": gpu, "tid": stream, "ts": span["ts"]}


def _write(path: Path, events: Iterable[Event], header: dict[str, Any]) -> None:
    scratch = path.with_name(f".{path.name}.part")
    try:
        path.parent.mkdir(exist_ok=True)
        with gzip.open(scratch, "wb", compresslevel=1) as file:
            file.write(b'{"traceEvents":[')
            remaining, separator = iter(events), b"\n"
            while batch := list(islice(remaining, 1000)):
                file.write(separator + b",\n".join(map(msgspec.json.encode, batch)))
                separator = b",\n"
            file.write(b"\n]" + (b"," + msgspec.json.encode(header)[1:] if header else b"}"))
        scratch.replace(path)
    except OSError as error:
        raise DiagError(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        scratch.unlink(missing_ok=True)
