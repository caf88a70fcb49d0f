from diag.analysis.steps.completeness import idle_in_syncs_us, lost_launches
from diag.rules import needs
from diag.rules.rule import Role, Rule, Verdicts
from diag.rules.run_data import RunData
from diag.units import duration

RULE = Rule(
    code="incomplete-trace",
    meaning="Part of the record is missing, so the figures cover only what is there.",
    evidence="The file is cut short or damaged, or launches have no kernel record, or the GPU shows no work while the "
    "host waits for it. Or a device's work is missing altogether, though operators or memory events name the device, "
    "or reads of a value wait for it.",
    fix="Record again with both CPU and CUDA activities, for only a few steps, and with no other profiler running. "
    "Let the profiler finish writing the file.",
    role=Role.REMARK,
    needs=(needs.steps,),
)
_MPS_FIX = "torch.profiler cannot record Apple's GPUs. Use torch.mps.profiler, with Instruments."
_SYNC_FIX = "Synchronize the device before recording begins, or record several steps."
_DEVICE_WORDS = {"cuda": "the GPU", "mps": "an Apple GPU (MPS)", "xpu": "an Intel GPU (XPU)", "mtia": "an MTIA device"}


def find(data: RunData) -> Verdicts:
    steps = data.steps
    view, timeline = steps.view, steps.view.timeline
    problems = list(timeline.damage)
    if view.unseen_device:
        problems.append(
            f"no kernel was recorded, though {_DEVICE_WORDS.get(view.unseen_device, view.unseen_device)} was in use"
        )
    elif not len(timeline.ops) and data.evidence.on_gpu:
        problems.append("no kernel was recorded, though the GPU was in use")
    elif found := lost_launches(view):
        problems.append(
            f"{found.lost:,} of {found.of:,} kernel launches have no kernel record, so idle time is overstated"
        )
    elif data.stacks and (found := lost_launches(data.stacks.view)) and not found.are_graph_launches:
        problems.append(
            f"in the steps with stacks, {found.lost:,} of {found.of:,} kernel launches have no kernel record, so the "
            "kernel time and FLOPs of layers, lines and shapes are too low"
        )
    if idle_us := idle_in_syncs_us(steps):
        problems.append(
            f"the host waits in syncs for {duration(idle_us)} per step while the GPU shows no work, so kernels are "
            "missing from the trace, or another process was using the GPU"
        )
    ours = steps.op_step >= 0
    is_backlog = False
    if ours.any() and (unlaunched := (view.ops.launch[ours] < 0).mean()) > 0.1:
        launched = view.ops.start[view.ops.launch >= 0]
        is_backlog = bool(len(launched)) and view.ops.start[ours & (view.ops.launch < 0)].max() < launched.min()
        problems.append(
            f"{unlaunched:.0%} of device operations have no launch record, so they belong to no layer or line. They "
            "were launched before recording began, or the record was dropped"
        )
    if problems:
        text = "; ".join(problems)
        fix = _MPS_FIX if view.unseen_device == "mps" else _SYNC_FIX if is_backlog and len(problems) == 1 else None
        yield RULE.finding(f"{text[0].upper()}{text[1:]}.", fix=fix)
