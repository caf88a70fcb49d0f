"""A device's collectives: their size, their time, and how much of it nothing hides."""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache
from weakref import WeakKeyDictionary

import numpy as np

from diag.analysis.steps.typical import Steps
from diag.analysis.timeline.intervals import Intervals
from diag.results import Collective
from diag.trace.names import Kind, OpKind, Role
from diag.trace.timeline import Ints

_KINDS = {
    "reduce_scatter": r"reduce_?scatter",
    "all_reduce": r"all_?reduce|cross_device_reduce",
    "all_gather": r"all_?gather",
    "all_to_all": r"all_?to_?all|deep_ep|dpsk::ep::",
    "broadcast": r"broadcast",
    "send_recv": r"send|recv",
    "barrier": r"barrier",
}


@dataclass(frozen=True)
class CollectiveCall:
    name: str
    start: int
    end: int
    step: int  # among all the windows
    is_typical: bool
    launch: int
    n_bytes: int | None
    group_size: int | None

    @property
    def us(self) -> float:
        return (self.end - self.start) / 1e3

    @property
    def bus_bytes(self) -> float | None:
        """What each rank's link carries, as NCCL's own tests count it."""
        if not (self.n_bytes and self.group_size):
            return None
        others = (self.group_size - 1) / self.group_size
        factors = {"all_reduce": 2 * others, "all_gather": others, "reduce_scatter": others, "all_to_all": others}
        return self.n_bytes * factors.get(self.name, 1)


_CALLS_OF = WeakKeyDictionary[Steps, list[CollectiveCall]]()  # a table, a rule and the other ranks all ask


@lru_cache(4096)
def _kind_of(*names: str) -> str:
    found = (kind for name in names for kind, words in _KINDS.items() if re.search(words, name, re.IGNORECASE))
    return next(found, "other")


def collective_calls(steps: Steps) -> list[CollectiveCall]:
    if steps not in _CALLS_OF:
        _CALLS_OF[steps] = _find_calls(steps)
    return _CALLS_OF[steps]


def _find_calls(steps: Steps) -> list[CollectiveCall]:
    view, host, timeline = steps.view, steps.view.host, steps.view.timeline
    ops = view.ops.take(view.ops.kind == OpKind.COMMUNICATION)
    if 2 * (ops.launch >= 0).sum() > len(ops):  # the rest were launched before the trace began
        ops = ops.take(ops.launch >= 0)
    if len(ops):
        start, end, name, launch = ops.start, ops.end, ops.name, ops.launch
    else:
        launch = np.flatnonzero(host.having(Role.COLLECTIVE) & view.in_process)
        start, end, name = host.start[launch], host.end[launch], host.name[launch]
    if not len(start):
        return []
    asked_at = np.where(launch >= 0, host.start[launch], start)
    step, typical = steps.windows.marker_of(asked_at), steps.typical.marker_of(asked_at)
    is_collective = timeline.names_where(lambda text: _kind_of(text) != "other")
    is_record = timeline.names_where("record_param_comms".__eq__)
    related = np.flatnonzero((is_collective | is_record)[host.name] & (host.kind <= Kind.ANNOTATION))
    callers, records = (_around(steps, launch, view.named(related, chosen)) for chosen in (is_collective, is_record))
    calls = []
    for row in np.flatnonzero(step >= 0).tolist():
        caller, record = callers[row], timeline.inputs(records[row]) if records[row] >= 0 else None
        kind = _kind_of(timeline.host_name(caller) if caller >= 0 else "", timeline.names[name[row]])
        n_bytes = record and record.message_bytes
        if not n_bytes and caller >= 0 and kind != "all_gather" and timeline.inputs(caller).shapes:
            n_bytes = timeline.inputs(caller).bytes_of(0)
        times, group = (int(start[row]), int(end[row])), record.group_size if record else None
        calls.append(
            CollectiveCall(kind, *times, int(step[row]), typical[row] >= 0, int(launch[row]), n_bytes or None, group)
        )
    return calls


def _around(steps: Steps, launch: Ints, among: Ints) -> Ints:
    return np.where(launch >= 0, steps.view.enclosing(np.maximum(launch, 0), among), -1)


def by_collective(steps: Steps, calls: list[CollectiveCall]) -> list[Collective]:
    by_name = defaultdict(list)
    for call in calls:
        if call.is_typical:
            by_name[call.name].append(call)
    rows, exposed = [], steps.attribution.parts["communication"]
    for name, own in by_name.items():
        running = Intervals.of([call.start for call in own], [call.end for call in own])
        total_us, carried = sum(call.us for call in own), [call.bus_bytes or 0 for call in own]
        rows.append(
            Collective(
                name=name,
                count=steps.per_step(len(own)),
                bytes=steps.per_step(sum(call.n_bytes or 0 for call in own)) or None,
                time_us=steps.per_step(total_us),
                exposed_us=steps.per_step((running & exposed).total) / 1e3,
                group_size=own[0].group_size,
                bus_bytes_per_s=sum(carried) / total_us * 1e6 if all(carried) and total_us else None,
            )
        )
        exposed -= running  # so that collectives that overlap each other do not count twice
    return sorted(rows, key=lambda row: -row.exposed_us)
