"""An imported trace as a run folder keeps it: the columns that diag read, and nothing else of the file.

That leaves out what makes a trace unsafe to send, such as the environment and command lines in an nsys export. It is
also far quicker to write and to read than JSON. The numbers of Kind and OpKind are part of this format.
"""

from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import zstandard

from diag.errors import DiagError
from diag.trace.builder import roles_of
from diag.trace.byte_stream import ByteStream
from diag.trace.timeline import Allocations, Device, DeviceOps, HostEvents, Timeline

MAGIC, SUFFIX = b"diag timeline 1\n", ".timeline.zst"
Table = dict[str, tuple[str, bytes]]  # each column's dtype and data


class _Saved(msgspec.Struct, kw_only=True):
    source: str
    names: list[str]
    host: Table
    ops: Table
    allocations: Table
    others: Table
    devices: list[Device]
    recorded_inputs: list[bytes]
    accelerator: str | None
    unread: dict[str, int]
    origin_ns: int
    rank: int | None
    world_size: int | None
    machine_has_gpu: bool
    versions: dict[str, str]
    damage: list[str]
    notes: list[str]


_TABLES = ("host", "ops", "allocations", "others")
_AS_THEY_ARE = [name for name in _Saved.__struct_fields__ if name not in _TABLES]


def save_timeline(timeline: Timeline, path: Path) -> None:
    """A role is left out, so that a later release can tell it anew from the event's name."""
    forward, backward = timeline.autograd_links
    saved = _Saved(
        host=_table({name: column for name, column in vars(timeline.host).items() if name != "role"}),
        ops=_table(vars(timeline.ops)),
        allocations=_table(vars(timeline.allocations)),
        others=_table({"thread_process": timeline.thread_process, "forward": forward, "backward": backward}),
        **{name: getattr(timeline, name) for name in _AS_THEY_ARE},
    )
    with zstandard.open(path, "xb", cctx=zstandard.ZstdCompressor(level=1, write_checksum=True)) as file:
        file.write(MAGIC)
        file.write(msgspec.msgpack.encode(saved))


def read_saved(content: ByteStream) -> Timeline:
    data = b"".join(content.unpacked())
    try:
        if content.is_cut_short:
            raise ValueError
        saved = msgspec.msgpack.decode(memoryview(data)[len(MAGIC) :], type=_Saved)
        host, ops, allocations, others = (_columns(getattr(saved, name)) for name in _TABLES)
        return Timeline(
            host=HostEvents(role=roles_of(host, saved.names, ops["launch"]), **host),
            ops=DeviceOps(**ops),
            allocations=Allocations(**allocations),
            thread_process=others["thread_process"],
            autograd_links=(others["forward"], others["backward"]),
            **{name: getattr(saved, name) for name in _AS_THEY_ARE},
        )
    except (ValueError, TypeError, LookupError):
        raise DiagError("it is damaged") from None


def _table(columns: dict[str, Any]) -> Table:
    """Lengths compress far better than ends."""
    columns = columns | ({"end": columns["end"] - columns["start"]} if "end" in columns else {})
    return {name: (column.dtype.str, np.ascontiguousarray(column).data.cast("B")) for name, column in columns.items()}  # type: ignore[misc]


def _columns(table: Table) -> dict[str, Any]:
    columns = {name: np.frombuffer(data, dtype).copy() for name, (dtype, data) in table.items()}
    return columns | ({"end": columns["end"] + columns["start"]} if "end" in columns else {})
