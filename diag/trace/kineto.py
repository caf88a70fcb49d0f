"""Reads torch.profiler's Chrome-trace JSON, from the 2021 format on."""

import re
from collections import Counter, defaultdict
from decimal import Decimal
from functools import cache
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np

from diag.errors import DiagError
from diag.trace.builder import NO_CORRELATION, Interner, TimelineBuilder
from diag.trace.byte_stream import ByteStream
from diag.trace.jsonstream import EventStream
from diag.trace.names import MPS_OPERATOR, Kind, OpKind
from diag.trace.timeline import Ints, Timeline
from diag.units import plural

HOST_CATEGORIES = {
    "cpu_op": Kind.OPERATOR,
    "Operator": Kind.OPERATOR,
    "operator": Kind.OPERATOR,
    "user_annotation": Kind.ANNOTATION,
    "cuda_runtime": Kind.API,
    "cuda_driver": Kind.API,
    "xpu_runtime": Kind.API,
    "xpu_driver": Kind.API,
    "mtia_runtime": Kind.API,
    "privateuse1_runtime": Kind.API,
    "privateuse1_driver": Kind.API,
    "Runtime": Kind.API,
    "runtime": Kind.API,
    "python_function": Kind.PYTHON,
    "overhead": Kind.OVERHEAD,
}
DEVICE_CATEGORIES = {
    "kernel": OpKind.KERNEL,
    "Kernel": OpKind.KERNEL,
    "gpu_memcpy": OpKind.MEMORY,
    "gpu_memset": OpKind.MEMORY,
    "Memcpy": OpKind.MEMORY,
    "Memset": OpKind.MEMORY,
    "mtia_ccp_events": OpKind.KERNEL,
}
# These repeat what other events say, or are no work.
_IGNORED_CATEGORIES = {"Trace", "gpu_user_annotation", "cuda_sync", "xpu_sync", "cuda_event", "cuda_profiler_range"}
_ACCELERATORS = {"xpu_runtime": "xpu", "xpu_driver": "xpu", "mtia_runtime": "mtia", "mtia_ccp_events": "mtia"}
_ACCELERATORS |= {"privateuse1_runtime": "privateuse1", "privateuse1_driver": "privateuse1", "hpu_op": "hpu"}
_DEVICE_TYPES = {1: "cuda", 6: "cuda", 9: "xla", 12: "xpu", 13: "mps", 15: "hpu", 19: "mtia", 20: "privateuse1"}
_AUTOGRAD_FLOW = "fwdbwd"
_ON_DEVICE = 16
_CODES: dict[str | None, int] = {
    **{category: int(kind) for category, kind in HOST_CATEGORIES.items()},
    **{category: _ON_DEVICE + kind for category, kind in DEVICE_CATEGORIES.items()},
}
_FLOAT_KEEPS_NANOSECONDS_BELOW_US = 2.0**43
_FRACTIONAL_TIME = re.compile(rb'"ts"\s*:\s*"?\d+\.')
_MAX_TIME_US = 4e15  # so that nanoseconds, and their sums, fit 64 bits
_VERSION_KEYS = ("cuda_runtime_version", "cuda_driver_version", "hip_runtime_version")
Id = int | float | str | None
_ABSENT = msgspec.Raw()
_DETAIL_MARKS = (b'"Input Dims"', b'"Device Type"', b'"Group size"')
_RECORDED_INPUTS = attrgetter("dims", "types", "values", "kernel_file", "dtype", "sent", "received", "group_size")


class _Args(msgspec.Struct, gc=False):
    correlation: int | str | None = NO_CORRELATION
    device: Id = None
    stream: Id = None
    n_bytes: Id = msgspec.field(default=0, name="bytes")


class _DetailedArgs(_Args, gc=False):
    """With shapes or memory events. Other traces are spared these fields."""

    dims: msgspec.Raw = msgspec.field(default=_ABSENT, name="Input Dims")
    types: msgspec.Raw = msgspec.field(default=_ABSENT, name="Input type")
    values: msgspec.Raw = msgspec.field(default=_ABSENT, name="Concrete Inputs")
    kernel_file: msgspec.Raw = _ABSENT
    dtype: msgspec.Raw = _ABSENT
    sent: msgspec.Raw = msgspec.field(default=_ABSENT, name="In msg nelems")
    received: msgspec.Raw = msgspec.field(default=_ABSENT, name="Out msg nelems")
    group_size: msgspec.Raw = msgspec.field(default=_ABSENT, name="Group size")
    device_type: Id = msgspec.field(default=None, name="Device Type")
    device_id: Id = msgspec.field(default=None, name="Device Id")
    address: Id = msgspec.field(default=0, name="Addr")
    allocated: Id = msgspec.field(default=0, name="Bytes")
    total: Id = msgspec.field(default=-1, name="Total Allocated")


class _Event(msgspec.Struct, gc=False):
    ph: str = ""
    cat: str | None = None
    name: Id = ""
    pid: Id = 0
    tid: Id = 0
    id: Id = None
    ts: float | None = None
    dur: float | None = None
    args: _Args | None = None


@cache
def _decoder(time: type, is_detailed: bool) -> msgspec.json.Decoder[list[_Event]]:
    fields: list[Any] = [("ts", time | None, None), ("args", (_DetailedArgs if is_detailed else _Args) | None, None)]
    event: Any = msgspec.defstruct("Event", fields, bases=(_Event,), gc=False)
    return msgspec.json.Decoder(list[event], strict=time is int)


_NO_ARGS = _Args()


def read_kineto(content: ByteStream) -> Timeline:
    reader = _Reader()
    stream = EventStream(content, reader.decode)
    for batch in stream:
        reader.add(batch)
    reader.pair_halves()
    header = stream.header
    properties = [p for p in _typed(header.get("deviceProperties"), list) or [] if isinstance(p, dict)]
    reader.builder.device_details = {
        _number(p.get("id")): (_typed(p.get("name"), str), _typed(p.get("computeMajor"), int)) for p in properties
    }
    timeline = reader.builder.build()
    timeline.accelerator = reader.accelerator(timeline)
    timeline.unread = dict(reader.unread)
    cut = stream.truncated or content.is_cut_short
    if not len(timeline.host.start) and not len(timeline.ops):
        kinds = f" (its categories are {', '.join(list(reader.unread)[:5])})" if reader.unread else ""
        raise DiagError("it ends before its first whole event" if cut else f"it holds no torch.profiler events{kinds}")

    distributed = _typed(header.get("distributedInfo"), dict) or {}
    timeline.rank = _typed(distributed.get("rank"), int)
    timeline.world_size = _typed(distributed.get("world_size"), int)
    timeline.machine_has_gpu = bool(properties)
    timeline.versions = {key: str(header[key]) for key in _VERSION_KEYS if key in header}
    if cut:
        timeline.damage.append("the file is cut short or corrupt, so only its whole events were read")
    if lost := stream.skipped + reader.unusable:
        timeline.damage.append(f"{plural(lost, 'damaged event')} could not be read")
    if stream.repaired:
        timeline.notes.append(f"Repaired {plural(stream.repaired, 'event')} that torch wrote as invalid JSON.")
    return timeline


class _Reader:
    def __init__(self) -> None:
        self.builder = TimelineBuilder("kineto")
        self.unusable = 0
        self.unread: Counter[str] = Counter()
        self._categories: set[str | None] = set()
        self._memory_devices: set[Id] = set()
        self._whole, self._exact, self._is_detailed = True, False, False
        self._halves: defaultdict[tuple[str, str], list[_Event]] = defaultdict(list)
        self._raw_threads = Interner()
        self._thread_ids: list[int] = []
        self._words = Interner()

    def decode(self, data: bytes) -> list[_Event]:
        self._is_detailed = self._is_detailed or any(mark in data for mark in _DETAIL_MARKS)
        if self._whole:  # older traces count whole microseconds, and need no search for lost digits
            try:
                return _decoder(int, self._is_detailed).decode(data)
            except msgspec.ValidationError:
                self._whole = False
        if not self._exact:
            events = _decoder(float, self._is_detailed).decode(data)
            sample = [event.ts for event in events[:: len(events) // 32 + 1] if event.ts]
            if max(sample, default=0) < _FLOAT_KEEPS_NANOSECONDS_BELOW_US or not _FRACTIONAL_TIME.search(data):
                return events
            self._exact = True
        return _decoder(Decimal, self._is_detailed).decode(data)

    def add(self, batch: list[_Event]) -> None:
        forms = set(map(attrgetter("ph", "cat"), batch))
        self._categories.update(category for _, category in forms)
        complete = [event for event in batch if event.ph == "X" and event.cat in _CODES]
        if unknown := {category for ph, category in forms if ph == "X"} - _CODES.keys() - _IGNORED_CATEGORIES:
            self.unread.update(str(event.cat) for event in batch if event.ph == "X" and event.cat in unknown)
        if any(ph in ("B", "E") for ph, _ in forms):
            for event in batch:
                if event.ph in ("B", "E") and _in_range(event.ts):
                    self._halves[str(event.pid), str(event.tid)].append(event)
        if ("i", "cpu_instant_event") in forms:
            self._add_allocations([event for event in batch if event.name == "[memory]" and _in_range(event.ts)])
        if ("s", _AUTOGRAD_FLOW) in forms or ("f", _AUTOGRAD_FLOW) in forms:
            self._add_flows([event for event in batch if event.cat == _AUTOGRAD_FLOW and _in_range(event.ts)])
        if ("X", "mtia_ccp_events") in forms or ("X", "mtia_runtime") in forms:
            complete = _as_cuda_would_record(complete)
        self._add_complete(complete)

    def accelerator(self, timeline: Timeline) -> str | None:
        named = sorted(_ACCELERATORS[category] for category in self._categories if category in _ACCELERATORS)
        if named:
            return named[0]
        if len(timeline.ops) or (timeline.host.kind == Kind.API).any():
            return "cuda"
        if timeline.names_where(MPS_OPERATOR).any():
            return "mps"
        return next((name for number, name in _DEVICE_TYPES.items() if number in self._memory_devices), None)

    def _starts_ns(self, events: list[_Event]) -> Ints:
        if self._exact:
            return np.array([round(Decimal(event.ts or 0) * 1000) for event in events], dtype=np.int64)
        return _nanoseconds(np.array([event.ts for event in events], dtype=float))

    def _add_allocations(self, events: list[_Event]) -> None:
        events = [event for event in events if isinstance(event.args, _DetailedArgs)]
        args: list[Any] = [event.args for event in events]
        self._memory_devices.update(each.device_type for each in args)
        self.builder.allocations.add(
            start=self._starts_ns(events),
            thread=self._threads(events),
            device=self._integers([each.device_id if each.device_type else -1 for each in args]),
            address=self._integers([each.address for each in args]),
            n_bytes=self._integers([each.allocated for each in args]),
            total_bytes=self._integers([each.total for each in args]),
        )

    def _inputs(self, events: list[_Event]) -> Ints:
        ids = self.builder.inputs.ids
        numbers = (
            ids[b"\0".join(_RECORDED_INPUTS(args))]
            if isinstance(args := event.args, _DetailedArgs) and (args.dims or args.group_size)
            else -1
            for event in events
        )
        return np.fromiter(numbers, dtype=np.int64, count=len(events))

    def _add_flows(self, events: list[_Event]) -> None:
        starts = self._starts_ns(events)
        self.builder.autograd_flows.add(
            start=starts,
            end=starts,
            thread=self._threads(events),
            id=self._integers([event.id for event in events]),
            is_backward=[event.ph == "f" for event in events],
        )

    def pair_halves(self) -> None:
        whole = []
        for halves in self._halves.values():
            begun: list[_Event] = []
            for event in sorted(halves, key=attrgetter("ts")):
                if event.ph == "B":
                    begun.append(event)
                elif begun:
                    # Where one event ends as the next begins, the name tells which is meant.
                    named = (i for i in reversed(range(len(begun))) if begun[i].name == event.name)
                    first = begun.pop(next(named, -1))
                    first.dur = float(Decimal(str(event.ts)) - Decimal(str(first.ts)))
                    first.args = first.args or event.args
                    whole.append(first)
            self.unusable += sum(event.cat in _CODES for event in begun)
        self._add_complete([event for event in whole if event.cat in _CODES])

    def _add_complete(self, events: list[_Event]) -> None:
        start_us = np.array([event.ts for event in events], dtype=float)
        length_us = np.array([event.dur for event in events], dtype=float)
        usable = (np.abs(start_us) < _MAX_TIME_US) & (length_us < _MAX_TIME_US) & (length_us > -1)
        if not usable.all():
            self.unusable += int((~usable).sum())
            self._add_complete([event for event, keep in zip(events, usable, strict=True) if keep])
            return
        start = self._starts_ns(events) if self._exact else _nanoseconds(start_us)
        end = start + _nanoseconds(length_us)
        code = np.array([_CODES[event.cat] for event in events], dtype=np.int8)
        name = self.builder.names.column([event.name for event in events])
        correlation = self._integers([(event.args or _NO_ARGS).correlation for event in events])

        host = code < _ON_DEVICE
        thread = self._threads(events)
        self.builder.host.add(
            start=start[host],
            end=end[host],
            name=name[host],
            kind=code[host],
            thread=thread[host],
            correlation=correlation[host],
            inputs=self._inputs(events)[host] if self._is_detailed else -1,
        )
        rows = np.flatnonzero(~host)
        if len(rows):
            ops = [(events[row], events[row].args or _NO_ARGS) for row in rows.tolist()]
            indices = self._integers([op.pid if args.device is None else args.device for op, args in ops])
            self.builder.ops.add(
                start=start[rows],
                end=end[rows],
                name=name[rows],
                kind=code[rows] - _ON_DEVICE,
                device=self.builder.devices.column(
                    [(None, index, op.pid) for index, (op, _) in zip(indices.tolist(), ops, strict=True)]
                ),
                stream=self._integers([op.tid if args.stream is None else args.stream for op, args in ops]),
                correlation=correlation[rows],
                in_graph=False,
                n_bytes=self._integers([args.n_bytes for _, args in ops]),
            )

    def _threads(self, events: list[_Event]) -> Ints:
        raw = self._raw_threads.column(map(attrgetter("pid", "tid"), events))
        if len(self._raw_threads.ids) > len(self._thread_ids):
            for pid, tid in self._raw_threads.values()[len(self._thread_ids) :]:
                self._thread_ids.append(self.builder.threads.ids[self._identifier(pid), self._identifier(tid)])
        return np.array(self._thread_ids, dtype=np.int64)[raw]

    def _integers(self, values: list[Any]) -> Ints:
        try:
            return np.array(values, dtype=np.int64)
        except (TypeError, ValueError, OverflowError):
            return np.array([self._identifier(value) for value in values], dtype=np.int64)

    def _identifier(self, value: Id) -> int:
        """7, "7" and "stream 7" are one id. Any other word gets a negative number of its own."""
        if value is None:
            return NO_CORRELATION
        number = _number(value)
        return number if number >= 0 else -2 - self._words.ids[value]


def _as_cuda_would_record(events: list[_Event]) -> list[_Event]:
    """MTIA files waits and copies with its kernels, and repeats each host sync on a track of the device's."""
    kept = []
    for event in events:
        if event.cat == "mtia_ccp_events" and event.name == "dma_request":
            event.cat = "gpu_memcpy"
        is_wait = event.cat == "mtia_ccp_events" and event.name in ("event_wait", "event_record")
        is_echo = event.cat == "mtia_runtime" and event.args is not None and event.pid == event.args.device
        if not (is_wait or is_echo):
            kept.append(event)
    return kept


def _number(value: object) -> int:
    found = re.fullmatch(r"(?:stream |GPU )?([0-9]{1,18})(?:\.0)?", str(value))
    return int(found[1]) if found else -1


def _in_range(ts: float | None) -> bool:
    return ts is not None and abs(float(ts)) < _MAX_TIME_US


def _nanoseconds(us: Any) -> Ints:
    whole = np.floor(us)
    return whole.astype(np.int64) * 1000 + np.rint((us - whole) * 1000).astype(np.int64)


def _typed(value: object, wanted: type) -> Any:
    return value if isinstance(value, wanted) else None
