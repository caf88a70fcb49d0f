import math
import re
from contextlib import suppress

from diag.analysis.breakdown.source_lines import lines_of
from diag.analysis.steps.typical import Steps
from diag.analysis.timeline.events import forward_origins
from diag.analysis.timeline.intervals import Intervals
from diag.rules import needs
from diag.rules.rule import Magnitude, Rule, Verdicts
from diag.rules.run_data import RunData
from diag.trace.inputs import Inputs
from diag.trace.names import Role
from diag.trace.timeline import grouped
from diag.units import duration

RULE = Rule(
    code="dense-embedding-gradient",
    topic="an embedding's dense gradient",
    meaning="A step looks up a few rows of a large embedding, and backward fills a gradient for all of them.",
    evidence="At most 5% of the rows are looked up, and that gradient takes over 10% of the step. The optimizer's work "
    "on it comes on top.",
    fix="Create the embedding with sparse=True. Its optimizer must then be SGD, Adagrad or SparseAdam, and no other "
    "layer may share its weights.",
    needs=(needs.kernel_times, needs.operators),
)
ROWS_SHARE, GRADIENT_SHARE = 0.05, 0.1  # a sparse gradient costs more for each row that it has
_GRADIENT = re.compile(r"^aten::embedding_dense_backward$")


def find(data: RunData) -> Verdicts:
    if not data.steps.view.timeline.names_where(_GRADIENT).any():
        return
    needs.shapes(data)
    steps, view = data.steps, data.steps.view
    gradients = steps.during(view.named(view.events(Role.COMPUTE), view.timeline.names_where(_GRADIENT)))
    for own in grouped(view.host.inputs[gradients]).values():
        events, (looked_up, rows) = gradients[own], _rows(view.timeline.inputs(gradients[own[0]]))
        looked_up = round(looked_up * steps.per_step(len(events)))
        launched = view.covered(events).holds(view.launch_start)
        on_device = Intervals.of(view.ops.start[launched], view.ops.end[launched])
        spent_us = steps.device_us(on_device if view.is_asynchronous else view.covered(events))
        yield Magnitude(spent_us)
        if looked_up < ROWS_SHARE * rows and spent_us > GRADIENT_SHARE * data.step.wall_us:
            origins = forward_origins(view, events)
            yield RULE.finding(
                f"This embedding has {rows:,} rows, and a step looks up {looked_up:,}. "
                f"Its dense gradient takes {duration(spent_us)}.",
                data.location(next(filter(None, lines_of(view, origins[origins >= 0])), None)),
                cost_us=spent_us,
            )


def spans(steps: Steps) -> Intervals:
    return steps.view.time_named(_GRADIENT)


def _rows(inputs: Inputs) -> tuple[int, int]:
    with suppress(ValueError, IndexError):
        return math.prod(inputs.shapes[1]), inputs.numbers(2)[0]
    return 0, 0
