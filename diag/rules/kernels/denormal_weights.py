import numpy as np

from diag.analysis.breakdown.operators.calls import Alike
from diag.rules import needs
from diag.rules.rule import Rule, Verdicts
from diag.rules.run_data import RunData
from diag.units import duration

RULE = Rule(
    code="denormal-weights",
    topic="arithmetic on denormal weights",
    meaning="Some weights are so near zero that products with them are denormal, which many CPUs compute slowly.",
    evidence="On a CPU, a product with a sample of a weight takes over 1.5 times as long as with its tiny values "
    "zeroed, and the products that take a tensor of that shape fill over 15% of the step. "
    "Activations are not looked at.",
    fix="Call torch.set_flush_denormal(True) before any other torch code, or zero the values under 1e-30 once.",
    needs=(needs.kernel_times,),
)
SLOWER_BY, PRODUCT_SHARE = 1.5, 0.15  # one short sample is noisy, so both must be clear


def find(data: RunData) -> Verdicts:
    if data.steps.view.is_asynchronous:
        return
    needs.live_run(data)
    slow = [weight for weight in data.evidence.hardware.denormal_weights if weight.slowdown > SLOWER_BY]
    products = [group for group in data.calls.groups if any(_takes(group, w.shape) for w in slow)]
    if (spent_us := sum(group.kernel_us for group in products)) > PRODUCT_SHARE * data.step.wall_us:
        worst = max(slow, key=lambda weight: weight.slowdown)
        yield RULE.finding(
            f"{worst.share:.1%} of {worst.name} is nearly zero, which makes a product with it {worst.slowdown:.1f} "
            f"times as slow on this CPU. Products of that shape take {duration(spent_us)}.",
            data.costliest_line(np.concatenate([group.events for group in products])),
            cost_us=spent_us * (1 - 1 / worst.slowdown),
        )


def _takes(group: Alike, shape: list[int]) -> bool:
    is_product = bool(group.cost and group.cost.is_product)
    return is_product and any(list(taken) in (shape, shape[::-1]) for taken in group.inputs.shapes)
