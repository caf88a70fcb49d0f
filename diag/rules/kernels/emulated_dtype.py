import numpy as np

from diag.rules import needs
from diag.rules.rule import Magnitude, Rule, Verdicts
from diag.rules.run_data import RunData
from diag.units import duration

RULE = Rule(
    code="emulated-dtype",
    topic="16-bit arithmetic that this CPU emulates",
    meaning="Matrix products run in 16 bits on a CPU that has no instructions for them, which is slower than float32.",
    evidence="Such products take over 20% of the step, and this CPU's measured peak for them is under half of "
    "float32's.",
    fix="On this CPU, keep the model in float32.",
    needs=(needs.kernel_times,),
)
PRODUCT_SHARE, SLOWER_BY = 0.2, 2  # a measured peak is noisy, so the ratio must be clear


def find(data: RunData) -> Verdicts:
    if data.steps.view.is_asynchronous:
        return
    needs.live_run(data)
    needs.shapes(data)
    peaks = data.evidence.hardware.measured_peaks
    for dtype in (dtype for dtype in ("float16", "bfloat16") if dtype in peaks):
        products = [
            group for group in data.calls.groups if group.dtype == dtype and group.cost and group.cost.is_product
        ]
        spent_us, ratio = sum(group.kernel_us for group in products), peaks["float32"] / peaks[dtype]
        if products:
            yield Magnitude(spent_us)
        flops = sum(group.cost.flops * group.count for group in products if group.cost)
        ratio = min(ratio, peaks["float32"] * spent_us / 1e6 / flops) if flops else 0  # a busy moment can spoil a peak
        if ratio > SLOWER_BY and spent_us > PRODUCT_SHARE * data.step.wall_us:
            yield RULE.finding(
                f"Matrix products run in {dtype} for {duration(spent_us)}. "
                f"This CPU is {ratio:.0f} times as fast in float32.",
                data.costliest_line(np.concatenate([group.events for group in products])),
                cost_us=spent_us * (1 - 1 / ratio),
                cause=dtype,
            )
