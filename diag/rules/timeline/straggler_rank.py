import statistics
from dataclasses import dataclass, field

import numpy as np

from diag.analysis.breakdown.collectives import CollectiveCall, collective_calls
from diag.analysis.steps.typical import Steps
from diag.analysis.timeline.intervals import Intervals
from diag.results import Finding, Run
from diag.rules import needs
from diag.rules.needs import NO_KERNEL_TIMES
from diag.rules.rule import Blind, Rule
from diag.trace.names import OpKind, Role
from diag.units import duration

RULE = Rule(
    code="straggler-rank",
    topic="waiting for one late rank",
    meaning="One rank reaches the collectives late, and the others wait for it inside them.",
    evidence="One rank spends the least time in collectives in most steps, by over 10% of the step. The ranks' clocks "
    "need not agree.",
    fix="Even out that rank's work or data, and check its GPU and its host for other load.",
    needs=(needs.other_runs,),
)
STRAGGLER_SHARE = 0.10  # of the step; some rank is always last
MOST_STEPS = 0.7  # otherwise the ranks take turns at being late


@dataclass
class RankWait:
    run: Run
    collective_us: list[float]  # for each step
    calls: list[CollectiveCall] = field(default_factory=list)

    @classmethod
    def of(cls, run: Run, steps: Steps | None) -> "RankWait":
        return cls(run, collective_times(steps), collective_calls(steps)) if steps else cls(run, [])


def collective_times(steps: Steps) -> list[float]:
    view = steps.view
    talking = view.ops.kind == OpKind.COMMUNICATION
    on_host = view.covered(np.flatnonzero(view.host.having(Role.COLLECTIVE) & view.in_process))
    inside = Intervals.of(view.ops.start[talking], view.ops.end[talking]) or on_host
    return (inside.within(steps.windows.start, steps.windows.end) / 1e3).tolist()


def straggler(ranks: list[RankWait]) -> tuple[Run, Finding] | None:
    """A collective ends on all ranks together, so the rank that spends the least time in them arrived last.

    This needs no common clock.
    """
    if any(rank.run.simulated for rank in ranks):
        raise Blind(NO_KERNEL_TIMES)
    ranks = [rank for rank in ranks if rank.run.step and any(rank.collective_us)]
    if len(ranks) < 2:
        raise Blind("fewer than two ranks have collectives in their traces")
    if len({len(rank.collective_us) for rank in ranks}) == 1:
        times = np.array([rank.collective_us for rank in ranks])
    else:
        times = np.array([[statistics.median(rank.collective_us)] for rank in ranks])
    last = int(np.argmin(np.median(times, axis=1)))
    waits = np.median(np.delete(times, last, axis=0), axis=0) - times[last]
    run, wait_us = ranks[last].run, float(np.median(waits))
    assert run.step
    if wait_us < STRAGGLER_SHARE * run.step.wall_us or (waits > 0).mean() < MOST_STEPS:
        return None
    own, others = _work(run), [_work(rank.run) for rank in ranks if rank.run is not run]
    extra = {name: us - statistics.median(other[name] for other in others) for name, us in own.items()}
    cause = max(extra, key=extra.__getitem__)
    why = f"It spends {duration(extra[cause])} more than they do in {cause} time."
    message = f"The other ranks wait {duration(wait_us)} per step in collectives for {run.name}. "
    return run, RULE.finding(
        message + (why if extra[cause] > wait_us / 4 else "Its trace does not show why."),
        cost_us=wait_us,
    )


def _work(run: Run) -> dict[str, float]:
    assert run.step
    parts = {name: us for name, us in run.step.parts().items() if name not in ("host", "communication")}
    return parts | run.step.host.classes()
