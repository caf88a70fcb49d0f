import statistics

from diag.analysis.stats import median_interval
from diag.rules.rule import Blind, Rule, Verdicts
from diag.rules.run_data import NO_KERNEL_TIMES, NOTHING_TIMED, RunData
from diag.units import duration

RULE = Rule(
    code="noisy-timing",
    meaning="The timings vary too much to trust small differences.",
    evidence="The median's 95% interval is wider than 10% of it, or warm-up ended before the times were steady.",
    fix="Stop other work on the machine, or ask for more --rounds (for a script, more --timed steps).",
)
NOISY_WIDTH = 0.10


def find(data: RunData) -> Verdicts:
    rounds = data.evidence.rounds_us
    if not rounds:
        data.require_probes()
        raise Blind(NOTHING_TIMED)
    if data.simulated:
        raise Blind(NO_KERNEL_TIMES)
    low, high = median_interval(rounds)
    if high - low > NOISY_WIDTH * statistics.median(rounds):
        yield RULE.finding(f"The median could lie anywhere from {duration(low)} to {duration(high)}.")
    elif not data.evidence.steady:
        yield RULE.finding("Step times were still changing when warm-up ran out of time.")
