import numpy as np

from diag.rules.rule import Rule, Verdicts
from diag.rules.run_data import RunData
from diag.trace import names
from diag.trace.names import LAUNCH_ROLES, Role

RULE = Rule(
    code="incomplete-trace",
    meaning="Part of the record is missing, so the figures cover only what is there.",
    evidence="A file that is cut short or damaged, launches whose kernels were not recorded, or a device whose work is "
    "missing: its operators or memory events name it, or reads of a value wait for it.",
    fix="Record the device's activity too, and few enough steps for the profiler's buffer. Let it finish writing, "
    "and run only one profiler at a time.",
)
LOST_KERNELS_SHARE = 0.01
_MPS_FIX = "torch.profiler cannot record Apple's GPUs. Use torch.mps.profiler, with Instruments."
_DEVICE_WORDS = {"cuda": "the GPU", "mps": "an Apple GPU (MPS)", "xpu": "an Intel GPU (XPU)", "mtia": "an MTIA device"}


def find(data: RunData) -> Verdicts:
    steps = data.steps
    view, timeline = steps.view, steps.view.timeline
    problems = list(timeline.damage)
    launches = view.named(view.events(*LAUNCH_ROLES), timeline.names_where(names.KERNEL_LAUNCH))
    launches = launches[~_while_recording_graphs(data, launches)]
    if view.unseen_device:
        problems.append(
            f"no kernel was recorded, though {_DEVICE_WORDS.get(view.unseen_device, view.unseen_device)} was in use"
        )
    elif not len(timeline.ops) and data.evidence.on_gpu:
        problems.append("no kernel was recorded, though the GPU was in use")
    elif len(launches):
        answered = timeline.ops.launch[timeline.ops.launch >= 0]
        # One launch may be recorded as a runtime call with a driver call inside it.
        outer = view.outermost(launches)
        served = np.isin(outer, view.enclosing(launches[np.isin(launches, answered)], outer))
        # The last launches may simply not have run when recording stopped, but not before a sync that returned.
        finished = view.host.start[view.events(Role.SYNC)].max(initial=0)
        due = (outer < answered.max(initial=-1)) | (view.host.start[outer] < finished)
        lost = int((due & ~served).sum())
        if lost > LOST_KERNELS_SHARE * len(outer):
            problems.append(
                f"{lost:,} of {len(outer):,} kernel launches have no kernel record, so idle time is overstated"
            )
    ours = steps.op_step >= 0
    if ours.any() and (unlaunched := (view.ops.launch[ours] < 0).mean()) > 0.1:
        problems.append(
            f"{unlaunched:.0%} of device operations have no launch record (launched before recording, or dropped)"
        )
    if problems:
        text = "; ".join(problems)
        yield RULE.finding(f"{text[0].upper()}{text[1:]}.", fix=_MPS_FIX if view.unseen_device == "mps" else None)


def _while_recording_graphs(data: RunData, launches: np.ndarray) -> np.ndarray:
    """A launch that is captured into a graph runs no kernel."""
    view = data.steps.view
    begins, ends = (
        view.named(view.events(Role.API), view.timeline.names_where(call))
        for call in (names.BEGIN_CAPTURE, names.END_CAPTURE)
    )
    capturing = np.searchsorted(begins, launches) > np.searchsorted(ends, launches)
    return capturing | view.time_in(Role.COMPILE).holds(view.host.start[launches])
