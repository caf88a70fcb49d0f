"""Any trace that diag reads as Chrome-trace events, and writing such events, for other viewers."""

import gzip
from collections.abc import Iterable, Iterator
from decimal import Decimal
from itertools import count, islice
from pathlib import Path
from typing import Any

import msgspec

from diag.errors import DiagError
from diag.trace.byte_stream import ByteStream
from diag.trace.jsonstream import EventStream
from diag.trace.names import Kind, OpKind
from diag.trace.read import read_trace, trace_format
from diag.trace.timeline import Timeline

Event = dict[str, Any]
_CATEGORIES = {
    Kind.OPERATOR: "cpu_op",
    Kind.ANNOTATION: "user_annotation",
    Kind.API: "cuda_runtime",
    Kind.PYTHON: "python_function",
    Kind.OVERHEAD: "overhead",
}
# A float cannot hold the nanoseconds of a time since 1970.
_DECODER = msgspec.json.Decoder(list[Event], float_hook=Decimal)
_ENCODER = msgspec.json.Encoder(decimal_format="number")


def events_of(trace: Path, header: dict[str, Any]) -> Iterator[Event]:
    """`header` is filled in once the events have been read."""
    if trace_format(trace) != "json":
        timeline = read_trace(trace)
        yield from _host_events(timeline)
        yield from _device_events(timeline)
        if timeline.rank is not None:
            header["distributedInfo"] = {"rank": timeline.rank, "world_size": timeline.world_size}
        return
    stream = EventStream(ByteStream(trace), _DECODER.decode)
    for batch in stream:
        yield from batch
    header.update(stream.header)


def microseconds(ns: int) -> Decimal:
    return Decimal(ns).scaleb(-3)


def span(timeline: Timeline, name: str, category: str, pid: int, tid: int, start: int, end: int) -> Event:
    times = {"ts": microseconds(start + timeline.origin_ns), "dur": microseconds(end - start)}
    return {"ph": "X", "cat": category, "name": name, "pid": pid, "tid": tid, **times}


def _track_of(timeline: Timeline, thread: int) -> tuple[int, int]:
    return int(timeline.thread_process[thread]), thread + 1


def _host_events(timeline: Timeline) -> Iterator[Event]:
    host = timeline.host
    columns = (column.tolist() for column in (host.name, host.kind, host.thread, host.start, host.end))
    for event, (name, kind, thread, start, end) in enumerate(zip(*columns, strict=True)):
        args: Event = {"correlation": event} if kind == Kind.API else {}
        if (inputs := timeline.inputs(event)).shapes:
            args |= {"Input Dims": inputs.shapes, "Input type": [dtype or "" for dtype in inputs.dtypes]}
        own = span(timeline, timeline.names[name], _CATEGORIES[kind], *_track_of(timeline, thread), start, end)
        yield own | {"args": args}


def _device_events(timeline: Timeline) -> Iterator[Event]:
    host, ops, arrows = timeline.host, timeline.ops, count(1)
    columns = (ops.name, ops.kind, ops.device, ops.stream, ops.launch, ops.start, ops.end, ops.n_bytes)
    for name, kind, device, stream, launch, start, end, n_bytes in zip(*(own.tolist() for own in columns), strict=True):
        gpu, is_copy = timeline.devices[device].index or 0, kind == OpKind.MEMORY
        own = span(timeline, timeline.names[name], "gpu_memcpy" if is_copy else "kernel", gpu, stream, start, end)
        args = {"correlation": launch, "device": gpu, "stream": stream}
        yield own | {"args": args | ({"bytes": n_bytes} if n_bytes > 0 else {})}
        if launch >= 0:  # the arrow from the launch to the kernel
            pid, tid = _track_of(timeline, int(host.thread[launch]))
            arrow = {"cat": "ac2g", "name": "ac2g", "id": next(arrows)}
            launched_at = microseconds(int(host.start[launch]) + timeline.origin_ns)
            yield arrow | {"ph": "s", "pid": pid, "tid": tid, "ts": launched_at}
            yield arrow | {"ph": "f", "bp": "e", "pid": gpu, "tid": stream, "ts": own["ts"]}


def write_events(path: Path, events: Iterable[Event], header: dict[str, Any]) -> None:
    scratch = path.with_name(f".{path.name}.part")
    try:
        path.parent.mkdir(exist_ok=True)
        with gzip.open(scratch, "wb", compresslevel=1) as file:
            file.write(b'{"traceEvents":[')
            remaining, separator = iter(events), b"\n"
            while batch := list(islice(remaining, 1000)):
                file.write(separator + b",\n".join(map(_ENCODER.encode, batch)))
                separator = b",\n"
            file.write(b"\n]" + (b"," + _ENCODER.encode(header)[1:] if header else b"}"))
        scratch.replace(path)
    except OSError as error:
        raise DiagError(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        scratch.unlink(missing_ok=True)
