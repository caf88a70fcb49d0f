"""Infers steps from the repetition of launches, where a trace has no markers."""

from dataclasses import dataclass

import numpy as np

from diag.analysis.device_view import DeviceView
from diag.errors import DiagError
from diag.trace import names
from diag.trace.names import OPERATOR_ROLES, Role
from diag.trace.timeline import Ints, Mask

# Start-up may precede the steps, but nothing may follow them: a model's head follows its identical layers.
MIN_REPEATING_SHARE = 0.6
MIN_REPEATS_AFTER_START_UP = 3
_MAX_PERIODS_TRIED = 20_000


@dataclass
class Repetition:
    starts: Ints
    ends: Ints
    length: int
    anchored: bool  # each repeat holds something that happens once a call, not once a layer


def find_repetition(view: DeviceView) -> Repetition | None:
    events, tokens, anchors = _sequence(view)
    found = _period(tokens)
    if found is None:
        return None
    first, period, repeats = found
    starts, ends = _markers(view, events, first + period * np.arange(repeats + 1))
    if (np.diff(starts) <= 0).any():
        return None
    return Repetition(starts, ends, period, bool(anchors[first : first + period].any()))


def split_evenly(view: DeviceView, count: int) -> tuple[Ints, Ints]:
    events, _, _ = _sequence(view)
    if not len(events) or len(events) % count:
        found = find_repetition(view)
        if found is None or len(found.starts) % count:
            raise DiagError(f"The trace's {len(events)} launches do not divide into {count} equal steps.")
        group = len(found.starts) // count
        return found.starts[::group], found.ends[group - 1 :: group]
    return _markers(view, events, np.arange(count + 1) * (len(events) // count))


def _sequence(view: DeviceView) -> tuple[Ints, Ints, Mask]:
    """Host events in order, a token that says what each did, and which of them are anchors."""
    host = view.host
    if view.is_asynchronous:
        launched = np.flatnonzero(view.ops.launch >= 0)
        work, first, counts = np.unique(view.ops.launch[launched], return_index=True, return_counts=True)
        tokens = view.ops.name[launched[first]].astype(np.int64) + (counts << 32)
    else:
        work = view.outermost(view.events(Role.COMPUTE))
        tokens = host.name[work].astype(np.int64)
    optimizer = view.timeline.names_where(lambda name: name.startswith(names.OPTIMIZER_STEP_PREFIX))
    calls = view.outermost(view.events(Role.GUARD, Role.REGION, Role.DATALOADER))
    marks = np.append(calls, view.named(view.events(Role.RANGE), optimizer))
    anchors = np.append(host.role[work] == Role.GRAPH_LAUNCH, np.ones(len(marks), dtype=bool))
    events, tokens = np.append(work, marks), np.append(tokens, host.name[marks])
    order = np.argsort(events)
    return events[order], tokens[order], anchors[order]


def _period(tokens: Ints) -> tuple[int, int, int] | None:
    """Where the repeats begin, their length, and their number."""
    total, backwards = len(tokens), tokens[::-1]
    if total < 2:
        return None
    for period in (np.flatnonzero(backwards[1 : total // 2 + 1] == backwards[0]) + 1)[:_MAX_PERIODS_TRIED].tolist():
        repeating = _matching_prefix(backwards, backwards[period:]) + period
        repeats = repeating // period
        if repeating == total:
            return 0, period, repeats
        if repeats >= MIN_REPEATS_AFTER_START_UP and repeating >= MIN_REPEATING_SHARE * total:
            return total - repeats * period, period, repeats
    return None


def _matching_prefix(a: Ints, b: Ints) -> int:
    done, block = 0, 64
    while done < len(b):
        stop = min(done + block, len(b))
        differing = np.flatnonzero(a[done:stop] != b[done:stop])
        if len(differing):
            return done + int(differing[0])
        done, block = stop, block * 4
    return len(b)


def _markers(view: DeviceView, events: Ints, edges: Ints) -> tuple[Ints, Ints]:
    """A step begins with the outermost operator around its first launch, and lasts until the next one begins."""
    host = view.host
    outer = view.outermost(view.events(*OPERATOR_ROLES, Role.REGION))
    bounds = np.append(events[edges[:-1]], events[edges[-1] - 1])
    around = view.enclosing(bounds, outer)
    bounds = np.where(around >= 0, around, bounds)
    starts = host.start[bounds[:-1]]
    return starts, np.append(starts[1:] - 1, max(host.end[bounds[-1]], starts[-1]))
