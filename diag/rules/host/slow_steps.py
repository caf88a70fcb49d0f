"""The timed steps that took far longer than the others of their kind."""

import statistics

from diag.evidence import HostLog

SLOW = 2.0  # times the median
LEAST_EXCESS_US = 3000  # the operating system pauses any process for less than this


def excess_by_step(log: HostLog) -> dict[int, float]:
    steps = list(zip(log.kinds, log.steps_us, strict=True))
    usual = {kind: statistics.median(us for own, us in steps if own == kind) for kind in set(log.kinds)}
    return {
        step: us - usual[kind]
        for step, (kind, us) in enumerate(steps)
        if us > max(SLOW * usual[kind], usual[kind] + LEAST_EXCESS_US)
    }
