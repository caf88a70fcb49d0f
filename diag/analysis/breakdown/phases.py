"""The step by training phase: data loading, forward, backward and the optimizer."""

import numpy as np

from diag.analysis.steps.typical import Steps
from diag.analysis.timeline.device_view import DeviceView
from diag.analysis.timeline.events import backward_nodes, optimizer_steps
from diag.analysis.timeline.intervals import Intervals
from diag.trace import names
from diag.trace.names import OPERATOR_ROLES, Role
from diag.trace.timeline import Ints


def phase_times(steps: Steps) -> dict[str, Intervals]:
    view = steps.view

    def starting(prefix: str, *roles: Role) -> Ints:
        return view.named(view.events(*roles), view.timeline.names_where(lambda name: name.startswith(prefix)))

    loading = view.time_in(Role.DATALOADER)
    optimizer = view.covered(starting("Optimizer.", Role.RANGE)) - loading - _closures(view)
    forward = view.covered(starting(names.FORWARD, Role.OWN_RANGE))
    nodes = view.covered(starting(names.BACKWARD_PREFIX, Role.DISPATCH))
    # The engine's time between two nodes is backward too, unless something else ran there.
    other = (view.time_in(*OPERATOR_ROLES) - nodes) | loading | optimizer
    between = Intervals(nodes.ends[:-1], nodes.starts[1:])
    quiet = other.within(between.starts, between.ends) == 0
    backward = (nodes | Intervals(between.starts[quiet], between.ends[quiet])) - loading - optimizer
    if not forward and backward:
        forward = other
    forward = forward - backward - loading - optimizer
    return {"data loading": loading, "forward": forward, "backward": backward, "optimizer": optimizer}


def _closures(view: DeviceView) -> Intervals:
    """optimizer.step(closure) runs forward and backward inside its own range. The update comes after them."""
    updates, nodes, host = optimizer_steps(view), backward_nodes(view), view.host
    if not len(nodes):
        return Intervals.of()
    last_node = nodes[np.maximum(np.searchsorted(host.start[nodes], host.end[updates]) - 1, 0)]
    has_closure = (host.start[last_node] > host.start[updates]) & (host.start[last_node] < host.end[updates])
    return Intervals.of(host.start[updates[has_closure]], host.end[last_node[has_closure]])


def phases(steps: Steps) -> dict[str, float]:
    """The step by training phase. While the device is busy, time goes to the phase that launched its work."""
    view, times = steps.view, phase_times(steps)
    if not any(times.values()):
        return {}
    busy, claimed, found = Intervals.of(view.ops.start, view.ops.end), Intervals.of(), {}
    for name, instants in times.items():
        launched = instants.holds(view.launch_start) & (view.ops.launch >= 0)
        owned = (Intervals.of(view.ops.start[launched], view.ops.end[launched]) | (instants - busy)) - claimed
        claimed |= owned
        found[name] = steps.device_us(owned)
    found["other"] = max(steps.wall_us - sum(found.values()), 0)
    return found
