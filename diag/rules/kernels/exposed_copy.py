import re

from diag.analysis.steps.typical import Steps
from diag.analysis.timeline.intervals import Intervals
from diag.rules import needs
from diag.rules.rule import Magnitude, Rule, Verdicts
from diag.rules.run_data import RunData
from diag.trace import names
from diag.units import duration, size

RULE = Rule(
    code="exposed-copy",
    topic="copies that no computation overlaps",
    meaning="The device copies data while no kernel runs. Pinned memory makes a copy faster, and does not hide it.",
    evidence="Copies in one direction, other than pageable ones, run alone for over 10% of the step.",
    fix="Copy the next batch on a second stream, with non_blocking=True, while this one computes. "
    "Or send less, such as uint8 images that the GPU converts.",
    needs=(needs.kernel_times, needs.gpu),
)
COPY_SHARE = 0.1  # hiding a copy takes a second stream, so it must gain much
_DIRECTIONS = (
    ("to the device", names.COPY_TO_DEVICE, RULE.fix),
    ("to the host", names.COPY_TO_HOST, "Reduce the result on the device first, or copy it on a second stream."),
    (
        "within the device",
        re.compile(r"^Memcpy (DtoD|D2D)"),
        "Avoid the copy: use a view, or write the result in place.",
    ),
    ("between devices", re.compile(r"^Memcpy PtoP"), "Keep the data on one device, or copy it on a second stream."),
)


def find(data: RunData) -> Verdicts:
    steps = data.steps
    timeline, ops = steps.view.timeline, steps.view.ops
    yield Magnitude(data.step.memory_us)
    for direction, pattern, fix in _DIRECTIONS:
        named = timeline.names_where(pattern) & ~timeline.names_where(names.PAGEABLE_COPY)
        copies = ops.take(named[ops.name] & (steps.op_step >= 0))
        alone_us = steps.device_us(Intervals.of(copies.start, copies.end) & steps.attribution.parts["memory"])
        if alone_us > COPY_SHARE * steps.wall_us:
            amount = size(steps.per_step(copies.n_bytes.sum())) if copies.n_bytes.any() else "Data"
            yield RULE.finding(
                f"{amount} is copied {direction} for {duration(alone_us)} per step, while no kernel runs.",
                data.kernels_named(pattern)[1],
                cost_us=alone_us,
                per_step=steps.per_step(len(copies)),
                fix=fix,
            )


def spans(steps: Steps) -> Intervals:
    return steps.attribution.parts["memory"]
