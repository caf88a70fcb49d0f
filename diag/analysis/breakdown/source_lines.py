"""Ties single host events to the user's source, where a trace has stacks."""

import numpy as np

from diag.analysis.timeline.device_view import DeviceView
from diag.analysis.timeline.events import backward_nodes, forward_origins, source_line, user_events
from diag.analysis.timeline.intervals import innermost
from diag.trace import names
from diag.trace.timeline import Ints


def table_name(name: str) -> str:
    """An event's name as the tables have it, so that a row can find its spans."""
    return "{}:{}".format(*line) if (line := source_line(name)) else names.plain_name(name)


def owners(view: DeviceView, events: Ints, spans: Ints) -> Ints:
    """For each event, the innermost of the lines or modules in `spans` that caused it, or -1.

    On an accelerator, autograd has a thread of its own, with no frame of the user's. Its work belongs to the forward
    operator that it differentiates, or else to the line that is waiting for it.
    """
    found = view.enclosing(events, spans)
    lost = np.flatnonzero(found < 0)
    if not (len(lost) and len(spans)):
        return found
    origin = forward_origins(view, events[lost])
    found[lost[origin >= 0]] = view.enclosing(origin[origin >= 0], spans)
    lost = lost[view.enclosing(events[lost], backward_nodes(view)) >= 0]
    lost = lost[found[lost] < 0]
    waiting = spans[view.host.thread[spans] == np.bincount(view.host.thread[spans]).argmax()]
    around = innermost(view.host.start[waiting], view.host.end[waiting], view.host.start[events[lost]])
    found[lost] = np.append(waiting, -1)[around]
    return found


def lines_of(view: DeviceView, events: Ints) -> list[tuple[str, int] | None]:
    if not len(lines := user_events(view)):
        return [None] * len(events)
    around = owners(view, events, lines)
    parsed = {event: source_line(view.timeline.host_name(event)) for event in np.unique(around[around >= 0]).tolist()}
    return [parsed.get(event) for event in around.tolist()]
