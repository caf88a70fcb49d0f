from diag.rules import needs
from diag.rules.rule import Blind, Effect, Role, Rule, Verdicts
from diag.rules.run_data import NOTHING_TIMED, RunData
from diag.units import duration


def _timed_rounds(data: RunData) -> None:
    if not data.evidence.timing.rounds_us:
        needs.live_run(data)
        raise Blind(NOTHING_TIMED)


RULE = Rule(
    code="noisy-timing",
    meaning="The timings vary too much to trust small differences.",
    evidence="The median's 95% interval is wider than 10% of it, or warm-up ended before the times were steady.",
    fix="Stop other work on the machine, or ask for more --rounds (for a script, more --timed steps).",
    role=Role.REMARK,
    needs=(_timed_rounds, needs.real_device),
)
NOISY_WIDTH = 0.10  # an interval that wide can hide a difference that matters
_UNEVEN_SHARE = 0.25  # of the step, for a cause to account for such noise


def find(data: RunData) -> Verdicts:
    assert data.run.timing
    (low, high), usual_us = data.run.timing.ci_us, data.run.timing.median_us
    uneven = (found for found, rule in data.findings_so_far() if Effect.UNEVEN_STEPS in rule.explains)
    cause = next((found for found in uneven if found.grows or found.impact_us() > _UNEVEN_SHARE * usual_us), None)
    fix = f"Fix {cause.code} first, which makes the steps differ, and measure again." if cause else None
    if high - low > NOISY_WIDTH * usual_us:
        yield RULE.finding(
            f"The timing is noisy: the step's time could be anywhere from {duration(low)} to {duration(high)}.",
            fix=fix,
            follows_from=cause.code if cause else None,
        )
    elif not data.evidence.timing.steady:
        yield RULE.finding(
            "Step times were still changing when warm-up ran out of time.",
            fix=fix,
            follows_from=cause.code if cause else None,
        )
