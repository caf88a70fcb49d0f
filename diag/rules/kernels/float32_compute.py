import numpy as np

from diag.analysis.prediction.forecast import Remedy
from diag.analysis.steps.typical import Steps
from diag.analysis.timeline.intervals import Intervals
from diag.evidence import Location
from diag.gpus import published_peaks
from diag.rules import needs
from diag.rules.models import is_module, with_backend_to_try
from diag.rules.rule import Magnitude, Rule, Trial, Verdicts
from diag.rules.run_data import RunData
from diag.trace import names
from diag.units import duration

RULE = Rule(
    code="float32-compute",
    topic="computing in 32 bits instead of 16",
    meaning="Matrix products, convolutions or attention run in float32 or TF32. A GPU's tensor cores are far faster in "
    "16 bits.",
    evidence="Such operators take over 20% of the step. diag knows them by their inputs' dtype or their "
    "kernels' names.",
    fix='Run the forward pass under torch.autocast("cuda", dtype=torch.bfloat16), and check the outputs.',
    needs=(needs.kernel_times, needs.cuda),
    needs_to_rule_out=(needs.kernel_names,),
    trials=(Trial("autocast", "autocast", lambda run, finding: is_module(run) and finding.cause == "bfloat16"),),
)
FLOAT32_SHARE = 0.2  # the fix costs precision, so it must gain much
LEAST_SPEEDUP, USUAL_PEAK_RATIO = 1.3, 8.0  # the first is an estimate; the second is for an unknown GPU
_FIRST_TENSOR_CORES, _FIRST_BFLOAT16 = 7, 8
_FLOAT16_FIX = (
    'This GPU has no bfloat16. Run the forward pass under torch.autocast("cuda", dtype=torch.float16), '
    "with a GradScaler for training, and check the outputs."
)


def find(data: RunData) -> Verdicts:
    steps = data.steps
    device = steps.view.device
    if (device.compute_major or _FIRST_TENSOR_CORES) < _FIRST_TENSOR_CORES:
        return
    spent_us, at = max(data.kernels_named(names.FLOAT32_PRODUCT), _by_dtype(data), key=lambda pair: pair[0])
    yield Magnitude(spent_us)
    if spent_us <= FLOAT32_SHARE * steps.wall_us:
        return
    peaks, is_tf32 = published_peaks(device.name), data.kernels_named(names.TF32_KERNEL)[0] > spent_us / 2
    now = peaks.get("tf32" if is_tf32 else "float32")
    most = peaks["float16"] / now if now else USUAL_PEAK_RATIO
    least_us = spent_us * (1 - 1 / min(LEAST_SPEEDUP, most))
    # Half the bytes also speed up the kernels around the products.
    most_us = spent_us * (1 - 1 / most) + max(data.step.kernel_us - spent_us, 0) / 2
    assumes = f"These kernels become from {LEAST_SPEEDUP} to {most:.1f} times as fast, and the others up to twice."
    yield Remedy("autocast", "Compute in 16 bits", assumes, saves_us=(least_us, most_us))
    has_bfloat16 = (device.compute_major or _FIRST_BFLOAT16) >= _FIRST_BFLOAT16
    yield RULE.finding(
        f"Matrix products, convolutions and attention run in {'TF32' if is_tf32 else 'float32'} for "
        f"{duration(spent_us)}, {spent_us / steps.wall_us:.0%} of the step.",
        at,
        cost_us=spent_us * (1 - 1 / most),
        fix=with_backend_to_try(RULE.fix, data.run, "autocast") if has_bfloat16 else _FLOAT16_FIX,
        cause="bfloat16" if has_bfloat16 else "float16",
    )


def spans(steps: Steps) -> Intervals:
    return steps.view.time_named(names.FLOAT32_PRODUCT)


def _by_dtype(data: RunData) -> tuple[float, Location]:
    groups = data.calls.groups
    found = [group for group in groups if group.cost and group.cost.is_product and group.dtype == "float32"]
    if not found:
        return 0.0, Location()
    return sum(group.kernel_us for group in found), data.costliest_line(np.concatenate([g.events for g in found]))
