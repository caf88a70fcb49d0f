"""Intervals and verdicts from rounds of timings."""

import math
import statistics
from collections.abc import Sequence

from diag.results import SAME_WITHIN, Verdict


def median_interval(values: Sequence[float]) -> tuple[float, float]:
    """A 95% interval for the median, from order statistics. Under six values it is their whole range."""
    ordered, n = sorted(values), len(values)
    outside, tail = 0, 0
    while (tail := tail + math.comb(n, outside)) * 40 <= 2**n:
        outside += 1
    outside = max(outside - 1, 0)
    return ordered[outside], ordered[n - 1 - outside]


def difference_interval(
    baseline: Sequence[float], candidate: Sequence[float], delta: float, paired: bool
) -> tuple[float, float] | None:
    """A 95% interval for candidate minus baseline. Rounds taken in turns are paired, so that drift cancels."""
    if min(len(baseline), len(candidate)) < 2:
        return None
    if paired:
        low, high = median_interval([b - a for a, b in zip(baseline, candidate, strict=False)])
        return min(low, delta), max(high, delta)
    (low_a, high_a), (low_b, high_b) = median_interval(baseline), median_interval(candidate)
    a, b = statistics.median(baseline), statistics.median(candidate)
    return delta - math.hypot(b - low_b, high_a - a), delta + math.hypot(high_b - b, a - low_a)


def verdict(baseline: float, delta: float, interval: tuple[float, float] | None) -> Verdict:
    if abs(delta) < SAME_WITHIN * baseline or delta == 0 or (interval and interval[0] <= 0 <= interval[1]):
        return "same"
    return "slower" if delta > 0 else "faster"


def rounds_differ(baseline: Sequence[float], candidate: Sequence[float]) -> bool:
    """Whether paired rounds differ too. Where a machine has two paces, each median can fall on either."""
    ratio = statistics.median(b / a for a, b in zip(baseline, candidate, strict=False))
    return abs(ratio - 1) >= SAME_WITHIN


def is_settled(baseline: Sequence[float], candidate: Sequence[float]) -> bool:
    """Whether more paired rounds are unlikely to change the verdict."""
    scale = statistics.median(baseline)
    delta = statistics.median(candidate) - scale
    low, high = difference_interval(baseline, candidate, delta, paired=True) or (-math.inf, math.inf)
    band = SAME_WITHIN * scale
    return low > band or high < -band or (low > -band and high < band)
