import numpy as np

from diag.analysis.breakdown.call_tree import Node
from diag.rules import needs
from diag.rules.host.activities import activity_in
from diag.rules.host.python_time import LEAST_US, SMALL_OPERATOR_US
from diag.rules.rule import Blind, Rule, Verdicts
from diag.rules.run_data import RunData
from diag.trace import names
from diag.trace.names import Role
from diag.units import duration

RULE = Rule(
    code="work-outside-model",
    topic="work outside the model",
    meaning="One line's operators take much of the step, and they are not part of the model or of its training.",
    evidence="A line's kernels take over 30% of the step, and no gradient flows through them. The line is outside the "
    "model, the loader, the backward pass and the optimizer. Matrix products, copies and loops of small operators have "
    "other findings.",
    fix="Compute a metric less often, or on less data. Compute what does not change once. Avoid a large intermediate "
    "tensor, as from a broadcast, a one-hot encoding or a full sort.",
    needs=(needs.kernel_times, needs.operators, needs.live_run),
)
OUTSIDE_SHARE = 0.3  # making a batch of random inputs, or an accuracy, stays under this
_COPIES = tuple(f"aten::{name}" for name in ("cat", "copy_", "clone", "contiguous", "to", "_to_copy"))


def find(data: RunData) -> Verdicts:
    tree, code = data.tree, data.user_code
    if not ((tree.role == Role.LINE).any() and tree.named(names.FORWARD).any()):
        raise Blind("no line of your own code calls the model")
    is_copy = np.array([name in _COPIES for name in tree.names])[tree.name]
    has_other_rules = tree.within(code.is_called_operator & (is_copy | code.is_product))
    kernel_us = tree.step_us * (tree.kind == Node.KERNEL) if tree.steps.view.is_asynchronous else tree.kernel_us
    weights = kernel_us * (code.is_outside_model & ~has_other_rules)
    for call in code.heavy_calls(weights, max(OUTSIDE_SHARE * data.step.wall_us, LEAST_US)):
        if call.us > SMALL_OPERATOR_US * tree.count[call.nodes & (weights > 0)].sum():
            activity, costliest = activity_in(data, call), code.costliest_operator(weights * call.nodes)
            yield RULE.finding(
                f"This line {activity.doing if activity else 'is'} outside the model, and its operators take "
                f"{duration(call.us)}, {call.us / data.step.wall_us:.0%} of the step. The costliest is {costliest}.",
                data.location_of(call.node),
                cost_us=call.us,
                fix=activity.fix if activity else None,
                cause=activity.cause if activity else None,
            )
