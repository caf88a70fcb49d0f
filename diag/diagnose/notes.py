"""Remarks on a trace and its steps that are no findings."""

import numpy as np

from diag.analysis.steps.completeness import clock_lateness_us, lost_launches
from diag.analysis.steps.typical import FAR_LONGER, Steps
from diag.evidence import Evidence
from diag.trace.names import Role
from diag.units import duration, plural


def notes_on(steps: Steps, stacks: Steps | None, evidence: Evidence) -> list[str]:
    view, timeline = steps.view, steps.view.timeline
    notes = [*timeline.notes, *filter(None, [steps.windows.note])]
    early = view.launch_start - view.ops.start
    if (early > 0).any():
        notes.append(
            f"Clock skew: {plural(int((early > 0).sum()), 'device operation')} began before the launch call, by up to "
            f"{duration(early.max() / 1e3)}. No launch time is counted for those."
        )
    if late_us := clock_lateness_us(view):
        notes.append(
            f"Clock skew: device operations end {duration(late_us)} after the syncs that waited for them, so the GPU's "
            "clock runs late. Up to that much of each idle gap is counted as launch time, and is really host time."
        )
    if stacks and (lost := lost_launches(stacks.view)) and lost.are_graph_launches:
        notes.append(
            "In the steps with stacks, the profiler did not tie a CUDA graph's kernels to their replay, so layers and "
            "lines leave those kernels out. The step's own figures are not affected."
        )
    if steps.drains_backlog.any() and not steps.drains_backlog.all():
        numbers = ", ".join(str(step + 1) for step in np.flatnonzero(steps.drains_backlog)[:5])
        notes.append(f"Step {numbers} finishes work that was launched earlier, so it is not counted as typical.")
    walls = steps.windows.end - steps.windows.start
    left_out = ~np.isin(steps.windows.start, steps.typical.start) & ~steps.is_warm_up & ~steps.drains_backlog
    if (long := walls[left_out & (walls > FAR_LONGER * steps.wall_us * 1e3)]).size:
        notes.append(
            f"The typical step leaves out {plural(long.size, 'far longer step')}, of up to "
            f"{duration(long.max() / 1e3)}. With them, the mean is {duration(walls.mean() / 1e3)}."
        )
    if len(view.events(Role.FRAME)):
        notes.append("The trace was recorded with stacks, which can nearly double host time.")
    if view.is_asynchronous and not (timeline.has_operators or evidence.is_live):
        notes.append("The trace has no operator events, so its host time cannot be split into Python and dispatch.")
    if not view.is_asynchronous and not timeline.has_operators:
        notes.append("The trace holds no kernels and no operators, so it cannot show where a step's time goes.")
    elif not view.is_asynchronous and timeline.machine_has_gpu and not (evidence.is_live or view.unseen_device):
        notes.append("No GPU activity was recorded. If the model ran on a GPU, 'kernel' here is only launch cost.")
    return notes
