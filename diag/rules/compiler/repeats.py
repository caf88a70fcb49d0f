"""What Dynamo's recompiles and Thunder's cache misses have in common."""

from diag.evidence import Phase, Signal, SignalKind
from diag.rules.compiler.guard_fixes import cause_and_fix
from diag.rules.rule import Note, Rule, Verdicts
from diag.rules.run_data import RunData
from diag.units import plural


def repeated_compiles(rule: Rule, data: RunData, kind: SignalKind, verb: str) -> Verdicts:
    for group in data.grouped(kind):
        timed = [signal for signal in group if signal.phase == Phase.TIMED]
        steps, times = data.evidence.timing.timed_steps, sum(signal.count for signal in timed)
        total = sum(signal.count for signal in group)
        took = [signal.took_us for signal in timed if signal.took_us]
        message = f"{group[0].subject}() {verb} {plural(total, 'time')}{_when(data, group, times)}: {reasons(group)}."
        cause, fix = cause_and_fix(group, total > 1) if kind == SignalKind.RECOMPILE else (None, None)
        at = group[0].at
        if kind == SignalKind.RECOMPILE and total == 1 and steps and group[0].phase in (Phase.SETUP, Phase.WARM_UP):
            yield Note(" ".join(filter(None, (at.file and f"{at.file}:{at.line}:", message, fix))))
            continue
        yield rule.finding(
            message,
            at,
            fix=fix,
            cause=cause,
            cost_us=_in_the_typical_step(data, sum(took)) if times >= steps else None,
            amortized_us=sum(took) / steps if took and steps else None,
            per_step=times / steps if times and steps else None,
        )


def _in_the_typical_step(data: RunData, took_us: float) -> float | None:
    """These compiles' share of all that the traced steps spend compiling."""
    all_us = sum(signal.took_us or 0 for signal in data.evidence.compiler.signals if signal.phase == Phase.TIMED)
    return (data.run.step.host.compile_us * took_us / all_us or None) if data.run.step and all_us else None


def _when(data: RunData, group: list[Signal], timed: int) -> str:
    if timed:
        return f", {timed} of them inside the timed steps"
    if not data.evidence.timing.timed_steps:
        return ""
    early = all(signal.phase in (Phase.SETUP, Phase.WARM_UP) for signal in group)
    return ", all before the timed steps" if early else ", none inside the timed steps"


def reasons(group: list[Signal]) -> str:
    texts = list(dict.fromkeys(signal.text for signal in group))
    return "; ".join(texts[:2]) + ("; and so on" if len(texts) > 2 else "")
