import re
import statistics

from diag.rules import needs
from diag.rules.rule import Blind, Rule, Verdicts
from diag.rules.run_data import RunData

RULE = Rule(
    code="excess-padding",
    topic="computing on padding",
    meaning="Batches of tokens are padded far beyond their longest sequence, and the model computes on the padding.",
    evidence="In the warm-up steps of `diag run`, sequences of different lengths leave over 40% of each batch's "
    "columns to padding alone. The cost takes the model's time to be in proportion to the width.",
    fix="Pad each batch to its longest sequence, as with padding='longest'. Under a compiler or CUDA graphs, round "
    "that "
    "up to one of a few widths.",
    needs=(needs.kernel_times,),
    needs_to_rule_out=(needs.operators,),
)
PADDING_SHARE = 0.4  # rounding up to a few widths, which is the fix, leaves some too
COST_SHARE = 0.15  # of the step
MIN_BATCHES = 3  # one batch may be short by chance
_LOOKUP = re.compile(r"embedding")


def find(data: RunData) -> Verdicts:
    batches = data.evidence.workload.padded_batches
    if not data.steps.view.timeline.names_where(_LOOKUP).any():
        return
    if len(batches) < MIN_BATCHES:
        needs.each_steps_time(data)
        raise Blind("too few batches of tokens were among the model's arguments during warm-up")
    share = statistics.fmean(1 - batch.longest / batch.width for batch in batches)
    # Made-up inputs, and columns that are always empty, give every row one length.
    is_ragged = len({length for batch in batches for length in (batch.longest, batch.shortest)}) > 1
    phases_us = data.step.phases_us
    model_us = phases_us.get("forward", 0) + phases_us.get("backward", 0) or data.step.kernel_us
    cost_us = share * min(model_us, data.step.kernel_us)
    if is_ragged and share > PADDING_SHARE and cost_us > COST_SHARE * data.step.wall_us:
        width, longest = max(batch.width for batch in batches), max(batch.longest for batch in batches)
        yield RULE.finding(
            f"This call is given {width:,} tokens a row, and the longest sequence in {len(batches)} batches has "
            f"{longest:,}. {share:.0%} of the token positions hold only padding.",
            batches[0].at,
            cost_us=cost_us,
        )
