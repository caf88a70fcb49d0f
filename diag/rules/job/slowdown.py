from collections import Counter
from dataclasses import dataclass

from diag.analysis.steps.pace import PaceChange
from diag.evidence import Location
from diag.job_evidence import ClockLog
from diag.results import Finding, LaterTrace
from diag.rules import needs
from diag.rules.host import step_growth
from diag.rules.host.activities import PYTHON_LOOP
from diag.rules.host.samples import THE_STEP_ITSELF, known_activity, mostly
from diag.rules.rule import Rule
from diag.units import duration

RULE = Rule(
    code="slowdown",
    topic="a slowdown",
    meaning="The job's steps became slower than they were at first.",
    evidence="diag clocks every step. From some step on, they take 1.5 times as long as before, or twice as long if "
    "either part lasts under 3 seconds. A slowdown that ends again counts if it lasted 5 seconds and a tenth of the "
    "job. The line comes from a later trace. Without one, diag names a line only if samples of the stack show that it "
    "is new, or that it adds over 20 ms to a step.",
    fix="Run the job with --watch, or use `diag trigger` while it is slow. diag then traces it and names the line.",
    needs=(needs.whole_run,),
)
MAIN_LINE_SHARE = 0.4  # of the added time
STANDS_OUT = 1.3  # times the growth of the rest of the step
STILL_SLOW = 1.25  # times the early step
_LEAST_SAMPLES, _NEW_LINE_SHARE = 3, 0.25
_LONG_LOOP = 10_000  # runs of a line
_SURE_SAMPLED_US = 20e3  # a sample waits up to 5 ms for the GIL, and so may land on a later line
_AT_THAT_LINE = "Find what changes at this line from that step on. Do that work less often, or make it cheaper."
_GROWING = "Look for a list, a file or a tensor that each step adds to, and that this line then reads in full."
_TRACE_FAILED = "Use `diag trigger` while the job is slow, and while it runs no profiler of its own."
_EVENLY = (
    "Look for other work on this machine, a GPU or CPU that throttles, or inputs that have become larger. No single "
    "line is to blame."
)


@dataclass(frozen=True)
class _Reason:
    words: str = ""
    at: Location | None = None
    fix: str | None = None


def finding(change: PaceChange, clock: ClockLog, later: list[LaterTrace], early_lines: set[str], steps: int) -> Finding:
    """`early_lines` are those that the first trace saw, as file:line."""
    before, after = duration(change.before_us), duration(change.after_us)
    during = [each for each in later if change.first_step <= each.first_step <= (change.last_step or each.first_step)]
    during = during[::-1] if change.is_gradual else during
    reason = (
        _from_lines(during) or _from_findings(change, during, early_lines) or _from_samples(change, clock, early_lines)
    )
    if change.is_gradual:
        message = f"The steps keep getting slower: from {before} to {after} within {clock.steps:,} steps."
    else:
        until = "on" if change.last_step is None else f"to about step {change.last_step:,}"
        message = (
            f"From about step {change.first_step:,} {until}, a step takes {change.after_us / change.before_us:.1f} "
            f"times as long: {after} against {before}."
        )
    return (step_growth.RULE if change.is_gradual else RULE).finding(
        f"{message} {reason.words}".strip(),
        reason.at,
        amortized_us=change.lost_us / steps,
        fix=_GROWING if change.is_gradual and reason.at else reason.fix or RULE.fix,
        cause="time" if change.is_gradual else None,
        grows=change.is_gradual,
    )


def _from_findings(change: PaceChange, traces: list[LaterTrace], early_lines: set[str]) -> _Reason | None:
    """Where the early or the later steps have no times for their lines."""
    for trace in traces:
        lead = f"In a trace from step {trace.first_step:,}"
        if (loop := trace.most_run) and loop.runs >= _LONG_LOOP and f"{loop.file}:{loop.line}" not in early_lines:
            at = Location(file=loop.file, line=loop.line, source=loop.source)
            return _Reason(f"{lead}, Python ran this line at least {loop.runs:,} times.", at, PYTHON_LOOP.fix)
        for found in trace.findings:
            # It is longer than a whole early step, so it cannot have been there then.
            if found.file and (found.cost_us or 0) > max(change.before_us, MAIN_LINE_SHARE * change.after_us):
                at = Location(file=found.file, line=found.line, source=found.source, callers=tuple(found.callers))
                return _Reason(f"{lead}, this line takes {duration(found.cost_us)}.", at, found.fix)
    return None


def _from_lines(traces: list[LaterTrace]) -> _Reason | None:
    for trace in traces:
        early_us, later_us = trace.early_step_us, trace.step_us
        if not (trace.lines and early_us and later_us and later_us > STILL_SLOW * early_us):
            continue
        line, lead = trace.lines[0], f"In a trace from step {trace.first_step:,}"
        rest_growth = (later_us - line.later_us) / max(early_us - line.early_us, 1)
        if line.later_us < STANDS_OUT * rest_growth * line.early_us:
            return _Reason(f"{lead}, all parts of the step are slower alike.", fix=_EVENLY)
        is_main = line.later_us - line.early_us > MAIN_LINE_SHARE * (later_us - early_us)
        own = next((found for found in trace.findings if (found.file, found.line) == (line.file, line.line)), None)
        was = (
            f"against {duration(line.early_us)} in the early steps"
            if line.early_us
            else "and the early steps did not run it"
        )
        words = f"{lead}, this line takes {duration(line.later_us)}, {was}."
        words += "" if is_main else " It grew the most, but most of the added time is in other lines."
        at = Location(file=line.file, line=line.line, source=line.source, callers=tuple(own.callers if own else ()))
        return _Reason(words, at, own.fix if own else _AT_THAT_LINE)
    return None


def _from_samples(change: PaceChange, clock: ClockLog, early_lines: set[str]) -> _Reason:
    first, last = change.first_step, change.last_step or clock.steps
    first, fast_until = ((first + 3 * last) // 4, (3 * first + last) // 4) if change.is_gradual else (first, first)
    early = Counter(line for step, line in clock.line_samples if step < fast_until)
    late = Counter(line for step, line in clock.line_samples if first <= step <= last)

    def added_us(line: int) -> float:
        return late[line] / late.total() * change.after_us - early[line] / max(early.total(), 1) * change.before_us

    for line in sorted(late, key=added_us, reverse=True)[:2]:
        sample = clock.lines[line]
        is_new = early_lines and f"{sample.at.file}:{sample.at.line}" not in early_lines and early[line] <= 1
        is_large = early.total() and added_us(line) > max(
            _SURE_SAMPLED_US, MAIN_LINE_SHARE * (change.after_us - change.before_us)
        )
        if late[line] >= _LEAST_SAMPLES and (is_large or (is_new and late[line] >= _NEW_LINE_SHARE * late.total())):
            activity = None if mostly([sample], THE_STEP_ITSELF) else known_activity([sample])
            before = "The early steps did not run it." if is_new else f"It was {early[line]} of {early.total()} before."
            words = f"This line has {late[line]} of the {late.total()} samples of the slow steps' stack. {before}"
            return _Reason(words, sample.at, activity.fix if activity else _AT_THAT_LINE)
    if any(first <= each.first_step <= last for each in clock.later):
        return _Reason("The trace that diag then made does not show why.", fix=_TRACE_FAILED)
    return _Reason("diag has no trace of the slow steps, so it does not know why.")
