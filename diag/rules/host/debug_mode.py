import re

import numpy as np

from diag.analysis.steps.typical import Steps
from diag.analysis.timeline.events import backward_nodes
from diag.rules import needs
from diag.rules.rule import Effect, Rule, Verdicts
from diag.rules.run_data import RunData
from diag.trace.names import OPERATOR_ROLES, OpKind, Role

RULE = Rule(
    code="debug-mode",
    topic="a debugging setting",
    meaning="A setting that is meant for debugging is on, and slows every step.",
    evidence="In a live run, diag reads the process's settings. In a trace, it finds a check for NaN in most backward "
    "nodes, launches that return only when their kernels end, or a driver allocation for every few kernels.",
    fix="Turn it off, except while you look for a bug.",
    needs_to_rule_out=(needs.host_log,),
    explains=Effect.ALL_HOST_TIME,
)
_MODES = {
    "anomaly": (
        "Anomaly detection is on, so every operator saves its stack and every gradient is checked.",
        "Remove set_detect_anomaly(True) or detect_anomaly(), except while you look for a bug.",
    ),
    "launch-blocking": ("Every launch waits for its kernel to end.", "Unset CUDA_LAUNCH_BLOCKING."),
    "no-caching": (
        "The caching allocator is off, so every tensor is allocated by the driver.",
        "Unset PYTORCH_NO_CUDA_MEMORY_CACHING, or on ROCm PYTORCH_NO_HIP_MEMORY_CACHING.",
    ),
    "deterministic": (
        "Deterministic algorithms are on, and some of them are far slower.",
        "Unless runs must repeat bit for bit, remove torch.use_deterministic_algorithms(True).",
    ),
    "tracer": ("A debugger, profiler or coverage tool traces every Python call.", "Run without it."),
    "tracemalloc": ("tracemalloc records every Python allocation.", "Run without it."),
}
_TOPICS = {
    "anomaly": "autograd's anomaly detection",
    "launch-blocking": "CUDA_LAUNCH_BLOCKING",
    "no-caching": "running without the caching allocator",
    "deterministic": "deterministic algorithms",
    "tracer": "a tool that traces Python",
    "tracemalloc": "tracemalloc",
}
_EMPTIES_CACHE = re.compile(r"cuda.memory\.py.*empty_cache$|_cuda_emptyCache")
_ENOUGH = 20  # events, to go by their share


def find(data: RunData) -> Verdicts:
    log = data.evidence.host_log
    modes = [*(log.debug_modes if log else ()), *(modes_in_trace(data.traced) if data.traced else ())]
    for mode in (mode for mode in _MODES if mode in modes):
        message, fix = _MODES[mode]
        yield RULE.finding(message, data.evidence.code.set_at.get(mode), fix=fix, cause=mode, topic=_TOPICS[mode])


def modes_in_trace(steps: Steps) -> list[str]:
    view, modes = steps.view, []
    nodes = backward_nodes(view)
    checks = view.named(view.events(*OPERATOR_ROLES), view.timeline.names_where("aten::isnan".__eq__))
    if len(nodes) >= _ENOUGH and len(np.unique(view.enclosing(checks, nodes))) > len(nodes) / 3:
        modes.append("anomaly")
    ours = (view.ops.launch >= 0) & (view.ops.kind == OpKind.KERNEL) & ~view.ops.in_graph & (steps.op_step >= 0)
    if ours.sum() < _ENOUGH or view.is_simulated or not view.is_cuda:
        return modes
    # A short kernel can end before its launch returns in any case.
    long = ours & (view.ops.end - view.ops.start > 50_000)
    if long.sum() >= _ENOUGH / 2 and (view.launch_end[long] >= view.ops.end[long]).mean() > 0.9:
        modes.append("launch-blocking")
    allocations, frees = (len(steps.during(view.events(role))) for role in (Role.ALLOCATE, Role.FREE))
    empties = view.timeline.names_where(_EMPTIES_CACHE).any()
    if min(allocations, frees) > ours.sum() / 3 and not empties:
        modes.append("no-caching")
    return modes
