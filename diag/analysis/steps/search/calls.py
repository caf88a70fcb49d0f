"""Steps from what torch itself records once per step: the optimizer's step, or a call of the outermost module."""

import numpy as np

from diag.analysis.steps.windows import Windows, windows_between
from diag.analysis.timeline.device_view import DeviceView
from diag.analysis.timeline.events import backward_nodes, optimizer_steps
from diag.analysis.timeline.launch_order import Work, count_starting
from diag.trace import names
from diag.trace.names import Role
from diag.trace.timeline import Ints

EVALUATION_SHARE = 0.1  # of a training step's work: with less, a batch was only fetched
MODEL_SHARE = 0.5  # of the work outside backward and the optimizer: with less, the module is one part of the model


def between_optimizer_steps(view: DeviceView, work: Work) -> Windows | None:
    updates, backward, host = optimizer_steps(view), backward_nodes(view), view.host
    if len(updates) < 2 or not len(work):
        return None
    ends = host.end[updates]
    # Optimizers that share one backward pass, as for two groups of parameters, end one step together.
    if len(backward):
        ends = ends[np.append(count_starting(view, backward, ends[:-1], ends[1:]) > 0, True)]
    if not 2 <= len(ends) <= len(work) / 2 or (len(backward) and ends[0] < host.start[backward[-1]] < ends[-2]):
        return None
    edges = np.append(view.extent[0], ends)
    edges = _with_evaluation(view, work, edges, backward) if len(backward) else edges
    windows = windows_between(view, edges[:-1], edges[1:], "the optimizer's steps")
    windows.is_open[0] = True
    windows.note = "The trace has no step markers, so diag ends each step at optimizer.step()."
    return windows


def _with_evaluation(view: DeviceView, work: Work, edges: Ints, backward: Ints) -> Ints:
    """A batch that is loaded and computed with no backward pass is a step of its own."""
    loads = view.host.start[view.outermost(view.events(Role.DATALOADER))]
    starts, ends = loads, np.append(loads[1:], view.extent[1])[: len(loads)]
    enough = EVALUATION_SHARE * np.median(work.count_between(edges[:-1], edges[1:]))
    evaluates = (count_starting(view, backward, starts, ends) == 0) & (work.count_between(starts, ends) >= enough)
    return np.union1d(edges, ends[evaluates])


def between_module_calls(view: DeviceView, work: Work) -> Windows | None:
    """A step runs from one call to the next, so it holds the backward pass and the loader too."""
    host, calls = view.host, view.outermost(view.events(Role.MODULE))
    if len(calls) < 2 or not len(work):
        return None
    inside = np.bincount(host.name[calls], work.count_between(host.start[calls], host.end[calls]))
    calls = calls[host.name[calls] == inside.argmax()]
    elsewhere = view.covered(np.append(backward_nodes(view), optimizer_steps(view)))
    if len(calls) < 2 or inside.max() < MODEL_SHARE * (~elsewhere.holds(work.asked_at)).sum():
        return None
    starts = host.start[calls]
    last_end = max(host.end[calls[-1]], host.end[work.event[-1]])
    model = view.timeline.host_name(calls[0]).removeprefix(names.MODULE_PREFIX).rsplit("_", 1)[0]
    windows = windows_between(view, starts, np.append(starts[1:] - 1, last_end), f"calls of {model}")
    windows.is_open[-1] = True
    windows.note = f"The trace has no step markers, so each step runs from one call of {model} to the next."
    return windows
