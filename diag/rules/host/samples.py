"""What the samples of a script's stack, taken while its steps were timed, say that it was doing."""

import re
from collections import Counter
from dataclasses import dataclass

from diag.evidence import HostLog, Location, Stall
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
    for at, _ in Counter(sample.at for sample in log.samples).most_common():
        samples = [sample for sample in log.samples if sample.at == at]
        share = sum(sample.us for sample in samples) / total_us
        recurs = len({sample.step for sample in samples}) > _LINE_SHARE * n_steps
        if share > _LINE_SHARE and recurs and not mostly(samples, THE_STEP_ITSELF):
            return SampledLine(at, known_activity(samples), share)
    return None


def known_activity(samples: list[Stall]) -> Activity | None:
    return next((activity for activity in ACTIVITIES if mostly(samples, re.compile(activity.pattern))), None)


def mostly(samples: list[Stall], pattern: re.Pattern[str]) -> bool:
    return 2 * sum(any(map(pattern.search, sample.functions)) for sample in samples) >= len(samples)
