import re

import numpy as np

from diag.analysis.steps.typical import Steps
from diag.analysis.timeline.intervals import Intervals
from diag.rules import needs
from diag.rules.models import is_transformers
from diag.rules.rule import Magnitude, Note, Rule, Trial, Verdicts
from diag.rules.run_data import RunData
from diag.trace import names
from diag.trace.names import OpKind, Role
from diag.trace.timeline import Ints, Mask
from diag.units import duration

RULE = Rule(
    code="attention-not-fused",
    topic="attention that is not fused",
    meaning="Attention runs as a matrix product, a softmax and another product, and stores the whole score matrix.",
    evidence="That sequence takes over 5% of the step. The cost is the time between the two products.",
    fix='Use torch.nn.functional.scaled_dot_product_attention, or attn_implementation="sdpa" in transformers.',
    needs=(needs.kernel_times,),
    needs_to_rule_out=(needs.kernel_names,),
    trials=(Trial("sdpa", suits=lambda run, finding: is_transformers(run) and not finding.cause),),
)
ATTENTION_SHARE = 0.05  # a smaller gain cannot be told from the noise between two runs
_FAST_PATH = re.compile(r"^aten::_(transformer_encoder_layer_fwd|native_multi_head_attention)$")  # no user's to change
_FALLBACK_FIX = (
    "scaled_dot_product_attention is in use, and fell back to its math backend. To see why, call it under "
    "torch.nn.attention.sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION])."
)
_ATTENTION_REACH = 12  # scaling, masking, casts and dropout come between the products and the softmax


def find(data: RunData) -> Verdicts:
    steps, view = data.steps, data.steps.view
    whole, between, middles = _attention(steps)
    if not view.timeline.has_operators and steps.per_step(len(middles)) < 2:
        return  # by kernel names alone, a single one could be a classifier's
    yield Magnitude(steps.per_step(len(middles)))
    running = steps.attribution.parts["kernel"]
    total_us = steps.device_us(whole & running)
    if total_us > ATTENTION_SHARE * steps.wall_us:
        is_fallback = view.timeline.has_operators and 2 * _in_sdpa(steps, middles).sum() > len(middles)
        if is_fallback and not view.is_asynchronous:
            yield Note("scaled_dot_product_attention runs unfused here, as it does on a CPU whenever dropout is on.")
            return
        yield RULE.finding(
            f"Attention runs as separate matrix products and a softmax, which take {duration(total_us)} per step.",
            data.commonest_line(middles) if view.timeline.has_operators else None,
            cost_us=steps.device_us(between & running),
            per_step=steps.per_step(len(middles)),
            fix=_FALLBACK_FIX if is_fallback else None,
            cause="math-backend" if is_fallback else None,
        )


def _in_sdpa(steps: Steps, events: Ints) -> Mask:
    view = steps.view
    is_sdpa = view.timeline.names_where(lambda name: "scaled_dot_product_attention" in name and "aten::" in name)
    return view.enclosing(events, view.named(view.events(Role.COMPUTE), is_sdpa)) >= 0


def spans(steps: Steps) -> Intervals:
    return _attention(steps)[0]


def _attention(steps: Steps) -> tuple[Intervals, Intervals, Ints]:
    """When it runs, when the work between its two products does, and each softmax."""
    view, host, ops = steps.view, steps.view.host, steps.view.ops
    if view.timeline.has_operators:
        before, middles, after = _attention_operators(steps)
        spans = Intervals.of(host.start[before], host.end[after]), Intervals.of(host.end[before], host.start[after])
        if view.is_asynchronous:
            whole, between = (
                Intervals.of(ops.start[rows], ops.end[rows]) for rows in (s.holds(view.launch_start) for s in spans)
            )
        else:
            whole, between = spans
    else:
        kernels = ops.take((steps.op_step >= 0) & (ops.kind == OpKind.KERNEL))
        before, middles, after = _sandwiches(steps, kernels.name, names.MATMUL_KERNEL, names.SOFTMAX_KERNEL)
        whole = Intervals.of(kernels.start[before], kernels.end[after])
        between = Intervals.of(kernels.end[before], kernels.start[after])
    return whole, between, middles


def _sandwiches(
    steps: Steps, name_ids: Ints, product: re.Pattern[str], softmax: re.Pattern[str]
) -> tuple[Ints, Ints, Ints]:
    """Positions of each softmax that has a matrix product shortly before and after it, and of those products."""
    products = np.flatnonzero(steps.view.timeline.names_where(product)[name_ids])
    middles = np.flatnonzero(steps.view.timeline.names_where(softmax)[name_ids])
    slot = np.searchsorted(products, middles)
    inner = (slot > 0) & (slot < len(products))
    middles, before, after = middles[inner], products[slot[inner] - 1], products[slot[inner]]
    close = (middles - before <= _ATTENTION_REACH) & (after - middles <= _ATTENTION_REACH)
    return before[close], middles[close], after[close]


def _attention_operators(steps: Steps) -> tuple[Ints, Ints, Ints]:
    view = steps.view
    parts = view.timeline.names_where(re.compile(f"{names.BATCHED_MATMUL_OP.pattern}|{names.SOFTMAX_OP.pattern}|mm$"))
    events = steps.during(view.outermost(view.named(view.events(Role.COMPUTE), parts)))
    whole_layers = view.named(view.events(Role.COMPUTE), view.timeline.names_where(_FAST_PATH))
    events = events[view.enclosing(events, whole_layers) < 0]
    before, middles, after = _sandwiches(steps, view.host.name[events], names.BATCHED_MATMUL_OP, names.SOFTMAX_OP)
    adjacent = (middles - before == 1) & (after - middles == 1)
    return events[before[adjacent]], events[middles[adjacent]], events[after[adjacent]]
