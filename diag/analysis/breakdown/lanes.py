"""The rows of the page's timeline, over the whole trace."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from diag.analysis.breakdown.operators.formulas import has_formula
from diag.analysis.steps.typical import Steps
from diag.analysis.timeline.device_view import DeviceView
from diag.analysis.timeline.events import layer_events, library_calls, user_events
from diag.analysis.timeline.intervals import Intervals
from diag.results import Finding
from diag.trace.names import LAUNCH_ROLES, OPERATOR_ROLES, OpKind, Role
from diag.trace.timeline import Ints, grouped

MAX_STREAMS, MAX_DEPTH = 12, 5
WORK_KINDS = tuple(kind.name.lower() for kind in OpKind)
_MAX_LEVELS_LOOKED_AT = 20


@dataclass(frozen=True)
class Spans:
    """Of one kind. They are host events, device operations, a finding's evidence or idle time."""

    kind: str
    start: Ints
    end: Ints
    events: Ints | None = None
    ops: Ints | None = None
    finding: Finding | None = None


NamedLane = tuple[str, list[Spans]]


def idle_causes(steps: Steps) -> dict[str, Intervals]:
    """The device's idle time, by part, with host time by what the host was doing."""
    attribution = steps.attribution
    causes = {name: attribution.parts["host"] & instants for name, instants in attribution.host_thread.items()}
    causes["cuda_api"] |= causes.pop("launch_calls") | causes.pop("waiting")
    return causes | {part: attribution.parts[part] for part in ("launch", "unknown")}


def lanes_of(steps: Steps, evidence: Sequence[tuple[Finding, Intervals]]) -> list[NamedLane]:
    """The last one is the idle time."""
    view, lines = steps.view, user_events(steps.view)
    of_findings: dict[str, list[Spans]] = {}
    for finding, at in evidence:
        of_findings.setdefault(finding.code, []).append(Spans("finding", at.starts, at.ends, finding=finding))
    ranges = {
        "range": view.outermost(view.events(Role.RANGE)),
        "dataloader": view.events(Role.DATALOADER),
        "compile": view.outermost(view.events(Role.COMPILE)),
        "guards": view.events(Role.GUARD),
    }
    idle = [Spans(cause, at.starts, at.ends) for cause, at in idle_causes(steps).items()]
    return [
        *of_findings.items(),
        _of_host(view, "ranges", ranges),
        *_nested(view, "compiled", "range", view.events(Role.REGION)),  # one inside another follows a graph break
        *_nested(view, "your lines", "line", lines),
        _of_host(view, "library calls", {"function": view.outermost(library_calls(view, lines))}),
        *_nested(view, "layers", "layer", layer_events(view)),
        *(_of_device(view) if view.is_asynchronous else _of_cpu(view)),
        ("GPU idle" if view.is_asynchronous and not view.is_simulated else "overhead", idle),
    ]


def _of_host(view: DeviceView, title: str, groups: dict[str, Ints]) -> NamedLane:
    return title, [Spans(kind, view.host.start[own], view.host.end[own], events=own) for kind, own in groups.items()]


def _nested(view: DeviceView, title: str, kind: str, events: Ints) -> Iterator[NamedLane]:
    """Where there are too many levels, those that only wrap the next give way."""
    levels: list[Ints] = []
    while len(events) and len(levels) < _MAX_LEVELS_LOOKED_AT:
        levels.append(view.outermost(events))
        events = np.setdiff1d(events, levels[-1], assume_unique=True)
    while len(levels) > MAX_DEPTH and view.covered(levels[1]).total > 0.9 * view.covered(levels[0]).total:
        del levels[0]
    for level in levels[:MAX_DEPTH]:
        yield _of_host(view, title, {kind: level})


def _of_cpu(view: DeviceView) -> Iterator[NamedLane]:
    """As in the call tree, the product inside an operator such as aten::linear has a time of its own."""
    computing = view.events(Role.COMPUTE)
    outer, collectives = view.outermost(computing), np.flatnonzero(view.host.having(Role.COLLECTIVE))
    inner = view.outermost(view.named(computing, view.timeline.names_where(has_formula)))
    yield _of_host(view, "kernels", {"communication": collectives, "kernel": outer})
    yield _of_host(view, "inside kernels", {"kernel": np.setdiff1d(inner, outer, assume_unique=True)})


def _of_device(view: DeviceView) -> Iterator[NamedLane]:
    ops = view.ops
    yield _of_host(view, "operators", {"dispatch": view.outermost(view.events(*OPERATOR_ROLES))})
    yield _of_host(view, "CUDA calls", {"launch_calls": view.events(*LAUNCH_ROLES), "waiting": view.events(Role.SYNC)})
    rows_of = grouped(ops.stream)
    busiest = sorted(rows_of, key=lambda stream: -len(rows_of[stream]))[:MAX_STREAMS]
    streams = {f"stream {stream}": rows_of[stream] for stream in sorted(busiest)}
    for title, rows in (streams | {"other streams": np.flatnonzero(~np.isin(ops.stream, busiest))}).items():
        groups = {kind.name.lower(): rows[ops.kind[rows] == kind] for kind in OpKind}
        yield title, [Spans(kind, ops.start[own], ops.end[own], ops=own) for kind, own in groups.items()]
