"""Perfetto drops an event that overlaps another on its track without lying inside it, so those are trimmed."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np

from diag.export.trace_events import Event, microseconds


def trimmed_lengths(events: Iterable[Event]) -> dict[int, int]:
    """New lengths in ns, by the events' positions. Of two that overlap, the one that loses less gives way."""
    tracks: defaultdict[str, array[int]] = defaultdict(lambda: array("q"))
    for position, event in enumerate(events):
        if event.get("ph") == "X":
            with suppress(KeyError, TypeError, ValueError, ArithmeticError):
                start = _nanoseconds(event["ts"])
                row = array("q", (position, start, start + _nanoseconds(event["dur"])))
                tracks[f"{event.get('pid')} {event.get('tid')}"] += row
    lengths: dict[int, int] = {}
    for track in tracks.values():
        rows = np.frombuffer(track, np.int64).reshape(-1, 3)
        lengths.update(_trim(rows[np.lexsort((-rows[:, 2], rows[:, 1]))].tolist()))
    return lengths


def _trim(rows: list[list[int]]) -> Iterator[tuple[int, int]]:
    running: list[list[int]] = []
    for position, start, end in rows:
        while running and running[-1][2] < end:
            outer, outer_start, outer_end = running[-1]
            if outer_end - start > end - outer_end:
                end = outer_end
                yield position, end - start
            elif running.pop() and outer_end > start:
                yield outer, start - outer_start
        running.append([position, start, end])


def _nanoseconds(us: Any) -> int:
    return round(Decimal(us) * 1000)


def nested(events: Iterable[Event], lengths: dict[int, int]) -> Iterator[Event]:
    for position, event in enumerate(events):
        if position in lengths:
            args = event["args"] if isinstance(event.get("args"), dict) else {}
            event |= {"dur": microseconds(lengths[position]), "args": args | {"recorded duration": event["dur"]}}
        yield event
