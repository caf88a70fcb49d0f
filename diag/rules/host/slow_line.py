import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from diag.analysis.costly_lines import LONG_GAP_NS, CostlyLine, costly_lines, recurring_gaps
from diag.analysis.intervals import Intervals
from diag.analysis.other_pass import carried_over
from diag.analysis.predict import Remedy
from diag.analysis.stacks import lines_of, source_line
from diag.analysis.steps import Steps, host_limits
from diag.evidence import HostLog, Location
from diag.rules.host.activities import (
    ACTIVITIES,
    LOADING,
    NEW_OBJECT,
    OPERATOR_LOOP,
    PARAMETER_LOOP,
    PLAIN_PYTHON,
    PYTHON_LOOP,
    SELF_APPEND,
    Activity,
)
from diag.rules.host.samples import commonest_chore
from diag.rules.rule import Blind, Magnitude, Rule, Verdicts
from diag.rules.run_data import RunData
from diag.trace.names import Role
from diag.trace.timeline import Ints
from diag.units import count, duration, kernel_label

RULE = Rule(
    code="slow-line",
    meaning="One line, or one recurring gap, holds much of the host's time.",
    evidence="Host time of one line, apart from the layers, loader, backward pass and optimizer that it calls, that "
    "delays the step by over 15% and 0.3 ms, or half that for a loop of small operators, which counts with its "
    "backward pass. Without stacks, long gaps before the same kernel.",
    fix="Record with stacks, or run the script under `diag run`, to see the line.",
)
LINE_SHARE = 0.15
LEAST_US = 300
_ACTIVITY_SHARE = 0.4  # of the line's time
_CHORE = re.compile("|".join(activity.pattern for activity in ACTIVITIES))
_WHEN_MENDED = "All of that line's host time goes."


@dataclass(frozen=True)
class SlowLine:
    line: CostlyLine
    at: Location
    activity: Activity
    cost_us: float
    instants: Intervals | None  # in the traced steps


def find(data: RunData) -> Verdicts:
    steps = data.steps if data.simulated else data.timed_work
    yield Magnitude(data.step.host.python_us)
    for slow in slow_lines(data):
        if slow.instants:
            file, line = slow.at.file, slow.at.line
            yield Remedy(
                "slow-line", "Mend the line", _WHEN_MENDED, slow.instants, may_warm_up=True, file=file, line=line
            )
        yield RULE.finding(
            f"This line {slow.activity.doing}, for {slow.cost_us / data.step.wall_us:.0%} of the step.",
            slow.at,
            cost_us=slow.cost_us,
            per_step=slow.line.runs,
            fix=slow.activity.fix,
            cause=slow.activity.cause,
        )
    if data.stacks or len(steps.view.events(Role.FRAME)):
        return
    if steps.view.is_asynchronous:
        yield from _gaps(steps, _least_us(data))
    if data.evidence.host_log and data.evidence.is_script:  # it has no steps with stacks
        yield from _sampled(data, data.evidence.host_log)


def slow_lines(data: RunData) -> Iterator[SlowLine]:
    steps, least_us = data.stacks or data.steps, _least_us(data)
    view = steps.view
    is_all_exposed = not view.is_asynchronous or data.simulated or host_limits(data.step)
    chores = view.covered(view.named(view.events(Role.FRAME), view.timeline.names_where(_CHORE)))
    for line in costly_lines(steps, least_us, is_all_exposed, chores):
        at = data.location(line.place)
        activity = _activity(steps, line, at.source or "")
        if activity is NEW_OBJECT:
            at = data.location(next(filter(None, lines_of(view, _constructors(steps, line))), line.place))
        instants = carried_over(line.instants, steps, data.steps) if data.stacks else line.instants
        timed_us = data.step.wall_us + min(data.step.residual_us, 0)
        cost_us = min(data.exposed_us(instants) if instants else line.us, timed_us)
        if cost_us >= line.least_us(least_us) and (activity in ACTIVITIES or not line.holds_the_loop):
            yield SlowLine(line, at, activity, cost_us, instants)


def spans(steps: Steps) -> Intervals:
    idle = steps.attribution.parts["host"] - steps.warm_up - steps.attribution.host_thread["dataloader"]
    is_long = idle.ends - idle.starts > LONG_GAP_NS
    return Intervals(idle.starts[is_long], idle.ends[is_long])


def _least_us(data: RunData) -> float:
    return max(LINE_SHARE * data.step.wall_us, LEAST_US)


def _sampled(data: RunData, log: HostLog) -> Verdicts:
    if not (chore := commonest_chore(log)):
        raise Blind("the loop ended before diag could follow its lines")
    yield RULE.finding(
        f"This line {chore.activity.doing}, for about {chore.share:.0%} of the timed steps' time.",
        chore.at,
        cost_us=chore.share * data.step.wall_us,
        fix=chore.activity.fix,
        cause=chore.activity.cause,
    )


def _gaps(steps: Steps, least_us: float) -> Verdicts:
    for gaps in recurring_gaps(steps, least_us):
        each = f"{count(gaps.per_step)} gaps of about" if gaps.per_step > 1 else "A gap of"
        inside = f" The host is in {gaps.inside}." if gaps.inside else ""
        yield RULE.finding(
            f"{each} {duration(gaps.each_us)} in each step, after {kernel_label(gaps.after)} and before "
            f"{kernel_label(gaps.before)}.{inside}",
            cost_us=gaps.us,
            per_step=gaps.per_step,
            cause="recurring-gap",
        )


def _activity(steps: Steps, line: CostlyLine, source: str) -> Activity:
    if not line.is_operator_loop and SELF_APPEND.matches(source):
        return SELF_APPEND
    view = steps.view
    frames = view.events(Role.FRAME)
    frames = frames[line.instants.within(view.host.start[frames], view.host.end[frames]) > 0]
    seen = Counter(view.host.name[frames].tolist())
    for activity in ACTIVITIES:
        matching = [name for name in seen if activity.matches(view.timeline.names[name])]
        if _fills(steps, line, frames[np.isin(view.host.name[frames], matching)]):
            return activity
    if not line.is_operator_loop and _fills(steps, line, _constructors(steps, line)):
        return NEW_OBJECT
    if line.is_python_loop:
        return PYTHON_LOOP
    if line.is_in_loader:
        return LOADING
    if not line.is_operator_loop:
        return PLAIN_PYTHON
    return PARAMETER_LOOP if PARAMETER_LOOP.matches(source) else OPERATOR_LOOP


def _fills(steps: Steps, line: CostlyLine, frames: Ints) -> bool:
    return (steps.view.covered(frames) & line.instants).total > _ACTIVITY_SHARE * line.instants.total


def _constructors(steps: Steps, line: CostlyLine) -> Ints:
    """The outermost calls of the user's own __init__ methods in which the line spends time."""
    view = steps.view
    is_own = view.timeline.names_where(lambda name: name.endswith(": __init__") and source_line(name))
    frames = view.outermost(view.named(view.events(Role.FRAME), is_own))
    return frames[line.instants.within(view.host.start[frames], view.host.end[frames]) > 0]
