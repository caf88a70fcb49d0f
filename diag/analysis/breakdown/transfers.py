"""Counts a step's launches, syncs and host-device copies, and finds the line of each."""

from collections import defaultdict
from typing import Literal

import numpy as np
from msgspec.structs import replace

from diag.analysis.breakdown.removable_work import distinct_waits
from diag.analysis.breakdown.source_lines import lines_of
from diag.analysis.steps.typical import Steps
from diag.analysis.steps.windows import Windows
from diag.analysis.timeline.device_view import DeviceView, all_devices
from diag.analysis.timeline.host_classes import blocking_calls
from diag.results import Counts, Transfer
from diag.trace import names
from diag.trace.names import OPERATOR_ROLES, OpKind, Role
from diag.trace.timeline import DeviceOps, Ints, distinct

MAX_TRANSFERS = 300
TransferKind = Literal["to host", "to device", "sync"]


def counts(steps: Steps, whole_process: bool) -> Counts:
    view, windows = _scope(steps, whole_process)
    ops = _launched_in(view, windows)
    totals = {
        "launches": len(distinct(ops.launch)),
        "kernels": (ops.kind != OpKind.MEMORY).sum(),
        "syncs": len(_waits(view, windows)),
        "copies_to_device": view.timeline.names_where(names.COPY_TO_DEVICE)[ops.name].sum(),
        "copies_to_host": view.timeline.names_where(names.COPY_TO_HOST)[ops.name].sum(),
    }
    return Counts(**{name: float(total) / len(windows) for name, total in totals.items()})


def transfers(steps: Steps, whole_process: bool, sources: dict[str, str]) -> list[Transfer]:
    view, windows = _scope(steps, whole_process)
    ops, waits = _launched_in(view, windows), _waits(view, windows)
    operators = view.events(*OPERATOR_ROLES)
    waiting_operators = view.enclosing(waits, operators)
    rows: list[Transfer] = []
    directions: dict[TransferKind, DeviceOps] = {
        "to host": ops.take(view.timeline.names_where(names.COPY_TO_HOST)[ops.name]),
        "to device": ops.take(view.timeline.names_where(names.COPY_TO_DEVICE)[ops.name]),
    }
    is_copys_wait = np.zeros(len(waits), dtype=bool)
    for kind, copies in directions.items():
        copying = view.enclosing(copies.launch, operators)
        copying = np.where(copying >= 0, copying, -2)  # outside any operator, which must not match a wait's -1
        blocks = np.isin(copying, waiting_operators) | np.isin(copies.launch, waits)
        is_copys_wait |= np.isin(waiting_operators, copying) | np.isin(waits, copies.launch)
        rows += _by_line(view, kind, copies.launch, copies.n_bytes, blocks, len(windows))
    bare = waits[~is_copys_wait]
    rows += _by_line(view, "sync", bare, np.zeros_like(bare), np.ones(len(bare), dtype=bool), len(windows))
    for row in rows:
        row.source = sources.get(f"{row.file}:{row.line}")
    return sorted(rows, key=lambda row: (not row.blocks, -row.per_step, row.file or "", row.line or 0))[:MAX_TRANSFERS]


def at_their_own_lines(rows: list[Transfer], eager: list[Transfer]) -> list[Transfer]:
    """Inside a compiled graph a transfer has only the graph's line. An eager pass that makes the same has its own."""
    outside = {(row.file, row.line, row.kind) for row in rows if not row.compiled}
    placed = []
    for row in rows:
        alike = [
            other for other in eager if other.kind == row.kind and (other.file, other.line, row.kind) not in outside
        ]
        same_size = [other for other in alike if other.bytes * row.per_step == row.bytes * other.per_step]
        matches = (found for found in (alike, same_size) if sum(other.per_step for other in found) == row.per_step)
        match = next(matches, None) if row.compiled else None
        placed += [replace(other, compiled=True, blocks=row.blocks) for other in match] if match else [row]
    return placed


def _scope(steps: Steps, whole_process: bool) -> tuple[DeviceView, Windows]:
    """Which steps are typical depends on their times. A simulated run counts them all, so that it repeats exactly."""
    view = all_devices(steps.view) if whole_process else steps.view
    return view, steps.windows if view.is_simulated else steps.typical


def _launched_in(view: DeviceView, windows: Windows) -> DeviceOps:
    return view.ops.take((view.ops.launch >= 0) & (windows.marker_of(view.launch_start) >= 0))


def _waits(view: DeviceView, windows: Windows) -> Ints:
    calls = blocking_calls(view)
    starts = view.host.start[calls]
    return distinct_waits(view, calls[(windows.marker_of(starts) >= 0) & ~view.time_in(Role.OWN_SYNC).holds(starts)])


def _by_line(
    view: DeviceView, kind: TransferKind, calls: Ints, n_bytes: Ints, blocks: np.ndarray, n_steps: int
) -> list[Transfer]:
    if not len(calls):
        return []
    is_aten = view.timeline.names_where(lambda name: name.startswith("aten::"))
    called = view.enclosing(calls, view.outermost(view.named(view.events(*OPERATOR_ROLES), is_aten)))
    operator = view.host.name[np.where(called >= 0, called, calls)]
    in_graph = view.enclosing(calls, view.events(Role.GRAPH_CALL)) >= 0
    groups = defaultdict(list)
    keys = zip(lines_of(view, calls), operator.tolist(), blocks.tolist(), in_graph.tolist(), strict=True)
    for key, size in zip(keys, n_bytes.tolist(), strict=True):
        groups[key].append(size)
    return [
        Transfer(
            kind=kind,
            operator=view.timeline.names[name],
            per_step=len(sizes) / n_steps,
            bytes=sum(sizes) / n_steps,
            blocks=waits,
            compiled=compiled,
            file=line[0] if line else None,
            line=line[1] if line else None,
        )
        for (line, name, waits, compiled), sizes in groups.items()
    ]
