"""What the samples of a script's stack, taken while its steps were timed, say that it was doing."""

import re
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass

from diag.evidence import HostLog, Location, SampledCall, SampledStack, Stall
from diag.results import Caller
from diag.rules.host.activities import ACTIVITIES, Activity

_LINE_SHARE = 0.25  # of the samples, and of the steps that they fall in
_ENOUGH_SAMPLES = 10
# torch's own entry points for a model, its training and its data, and diag's.
THE_STEP_ITSELF = re.compile(
    r"^modules/module\.py:_call_impl|^autograd/\S+:backward|^(optim|_dynamo|instruments|script)/\w+\.py:(?!__init__)"
    r"|^data/dataloader\.py:__next__"
)


@dataclass(frozen=True)
class SampledLine:
    at: Location
    activity: Activity | None
    share: float  # of the sampled time


def commonest_line(log: HostLog) -> SampledLine | None:
    """One that is no part of the model's work, and was sampled often and in many steps."""
    if len(log.samples) < _ENOUGH_SAMPLES:
        return None
    total_us, n_steps = sum(sample.us for sample in log.samples), len({sample.step for sample in log.samples})
    for samples in by_line(log.samples):
        share = sum(sample.us for sample in samples) / total_us
        recurs = len({sample.step for sample in samples}) > _LINE_SHARE * n_steps
        if share > _LINE_SHARE and recurs and not mostly(samples, THE_STEP_ITSELF):
            return SampledLine(samples[0].at, known_activity(samples), share)
    return None


def is_usual_line(log: HostLog, slow_steps: Container[int], at: Location) -> bool:
    """Whether it fills much of the steps of ordinary length."""
    lines = [(sample.at.file, sample.at.line) for sample in log.samples if sample.step not in slow_steps]
    return lines.count((at.file, at.line)) > _LINE_SHARE * len(lines)


def by_line(samples: list[Stall]) -> list[list[Stall]]:
    """The commonest line first, whoever calls it."""
    groups = defaultdict(list)
    for sample in samples:
        groups[sample.at.file, sample.at.line].append(sample)
    return sorted(groups.values(), key=len, reverse=True)


def as_stacks(samples: list[Stall]) -> list[SampledStack]:
    """For the call tree, of a script that has no steps with stacks. The model's own work gets no calls."""

    def calls(at: Location) -> tuple[SampledCall, ...]:
        places: list[Caller | Location] = [*reversed(at.callers), at]
        return tuple(SampledCall(file=place.file, line=place.line) for place in places)

    return [
        SampledStack(calls=calls(each.at) if each.at.file and not mostly([each], THE_STEP_ITSELF) else (), us=each.us)
        for each in (samples if len(samples) >= _ENOUGH_SAMPLES else ())
    ]


def known_activity(samples: list[Stall]) -> Activity | None:
    return next((activity for activity in ACTIVITIES if mostly(samples, re.compile(activity.pattern))), None)


def mostly(samples: list[Stall], pattern: re.Pattern[str]) -> bool:
    return 2 * sum(any(map(pattern.search, sample.functions)) for sample in samples) >= len(samples)
