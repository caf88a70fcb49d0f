from diag.analysis.steps.typical import Steps
from diag.analysis.timeline.intervals import Intervals
from diag.rules import needs
from diag.rules.rule import Blind, Magnitude, Rule, Trial, Verdicts
from diag.rules.run_data import RunData
from diag.trace import names
from diag.units import duration

RULE = Rule(
    code="tf32-off",
    topic="matrix products that run without tensor cores",
    meaning="float32 matrix products run without tensor cores on a GPU that has TF32.",
    evidence="Plain float32 GEMM kernels take over 10% of the step, on NVIDIA compute capability 8 or later.",
    fix='Call torch.set_float32_matmul_precision("high"), which costs some precision, or use bfloat16.',
    needs=(needs.kernel_times, needs.cuda),
    needs_to_rule_out=(needs.kernel_names,),
    trials=(Trial("tf32"),),
)
TF32_SHARE = 0.10  # the fix costs a little precision
_FIRST_TF32_MAJOR = 8


def find(data: RunData) -> Verdicts:
    steps = data.steps
    if steps.view.device.compute_major is None:
        raise Blind("the trace does not say which GPU it ran on")
    if steps.view.device.compute_major < _FIRST_TF32_MAJOR:
        return
    ops = steps.view.ops
    plain = steps.view.timeline.names_where(names.FP32_MATMUL)[ops.name]
    yield Magnitude(steps.per_step((plain & (steps.op_step >= 0)).sum()))
    spent_us = steps.device_us(Intervals.of(ops.start[plain], ops.end[plain]))
    if spent_us > TF32_SHARE * steps.wall_us and "AMD" not in (steps.view.device.name or ""):
        overridden = data.evidence.environment.get("NVIDIA_TF32_OVERRIDE") == "0"
        yield RULE.finding(
            f"float32 matrix products run without tensor cores for {duration(spent_us)}, "
            f"{spent_us / steps.wall_us:.0%} of the step.",
            per_step=steps.per_step((plain & (steps.op_step >= 0)).sum()),
            fix="Unset NVIDIA_TF32_OVERRIDE, which turns TF32 off whatever torch asks for." if overridden else None,
        )


def spans(steps: Steps) -> Intervals:
    return steps.view.time_named(names.FP32_MATMUL)
