"""How a job's pace changed over its steps, and which lines differ between two traces of it."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from diag.job_evidence import SLOWDOWN_RATIO
from diag.results import LineChange, Run, Stretch

BRIEF_US, BRIEF_RATIO = 3e6, 2.0  # over a shorter time, a shared machine's own pace changes by nearly this much
LEAST_SLOW_US, LEAST_STRETCHES = 100e3, 3
PASSING_US, PASSING_SHARE = 5e6, 0.1  # a slowdown that ends again must have lasted this long, and this much of the job
QUARTER_RISE = 1.08
MAX_LINE_CHANGES = 10


@dataclass(frozen=True)
class PaceChange:
    first_step: int
    last_step: int | None  # None if it lasts to the end
    before_us: float
    after_us: float
    lost_us: float
    is_gradual: bool = False


def pace_change(stretches: list[Stretch]) -> PaceChange | None:
    if len(stretches) < 2 * LEAST_STRETCHES:
        return None
    return _steady_rise(stretches) or _jump(stretches, SLOWDOWN_RATIO) or _jump(stretches, BRIEF_RATIO)


def _typical_us(stretches: list[Stretch]) -> float:
    return float(np.median([each.typical_us for each in stretches]))


def _total_us(stretches: list[Stretch]) -> float:
    return sum(each.total_us for each in stretches)


def _lost_us(stretches: list[Stretch], usual_us: float) -> float:
    return sum(max(each.typical_us - usual_us, 0) * each.steps for each in stretches)


def _is_clear(before: list[Stretch], after: list[Stretch]) -> bool:
    is_brief = min(_total_us(before), _total_us(after)) < BRIEF_US
    ratio = _typical_us(after) / max(_typical_us(before), 1e-3)
    return ratio >= (BRIEF_RATIO if is_brief else SLOWDOWN_RATIO) and _total_us(after) >= LEAST_SLOW_US


def _steady_rise(stretches: list[Stretch]) -> PaceChange | None:
    """A jump raises at most two quarters over the one before."""
    edges = np.linspace(0, len(stretches), 5).astype(int)
    quarters = [stretches[start:end] for start, end in zip(edges, edges[1:], strict=False)]
    levels_us = np.array(list(map(_typical_us, quarters)))
    rises_us = np.diff(levels_us)
    if not ((levels_us[1:] > QUARTER_RISE * levels_us[:-1]).all() and rises_us.max() < 0.7 * rises_us.sum()):
        return None
    if not _is_clear(quarters[0], quarters[-1]):
        return None
    before_us, after_us = _typical_us(stretches[:LEAST_STRETCHES]), _typical_us(stretches[-LEAST_STRETCHES:])
    return PaceChange(stretches[0].first_step, None, before_us, after_us, _lost_us(stretches, before_us), True)


def _jump(stretches: list[Stretch], ratio: float) -> PaceChange | None:
    """The slow part is the range of stretches in which the slow ones most outweigh the others."""
    early_us = np.minimum.accumulate([_typical_us(stretches[: max(n, 2)]) for n in range(len(stretches))])
    best, start, end, score, since = 0.0, 0, 0, 0.0, 0
    for position, stretch in enumerate(stretches):
        is_slow = position >= 2 and stretch.typical_us > ratio * early_us[position]
        score, since = (score, since) if score > 0 else (0, position)
        score += stretch.steps * (1 if is_slow else -2)
        if score > best:
            best, start, end = score, since, position + 1
    before, slow, rest = stretches[:start], stretches[start:end], stretches[end:]
    if len(slow) < LEAST_STRETCHES or not _is_clear(before, slow):
        return None
    before_us, after_us = _typical_us(before), _typical_us(slow)
    has_ended = len(rest) > 1 and _typical_us(rest) < (before_us + after_us) / 2
    if has_ended and _total_us(slow) < max(PASSING_US, PASSING_SHARE * _total_us(stretches)):
        return None
    first_step = _first_slow_step(before[-1], slow[0], before_us, after_us)
    last_step = rest[0].first_step if has_ended else None
    return PaceChange(first_step, last_step, before_us, after_us, _lost_us(slow, before_us))


def _first_slow_step(last_fast: Stretch, first_slow: Stretch, before_us: float, after_us: float) -> int:
    """The change lies in one of these two. Their total time says how many of their steps were slow."""
    fast_steps = [
        np.clip((after_us * each.steps - each.total_us) / (after_us - before_us), 0, each.steps)
        for each in (last_fast, first_slow)
    ]
    return round(first_slow.first_step - min(last_fast.steps - fast_steps[0], last_fast.steps / 2) + fast_steps[1])


def line_changes(early: Run, later: Run, sources: dict[str, str]) -> list[LineChange]:
    before, after = _by_line(early), _by_line(later)
    changes = [
        LineChange(file=file, line=line, source=sources.get(f"{file}:{line}"), early_us=before[file, line], later_us=us)
        for (file, line), us in after.items()
    ]
    return sorted(changes, key=lambda change: change.early_us - change.later_us)[:MAX_LINE_CHANGES]


def _by_line(run: Run) -> Counter[tuple[str, int]]:
    """Each call's own time goes to the nearest of the user's lines above it."""
    lines: list[tuple[str, int] | None] = []
    totals = Counter[tuple[str, int]]()
    for call in run.calls:
        inherited = None if call.parent is None else lines[call.parent]
        lines.append(line := (call.file, call.line) if call.kind == "line" and call.file and call.line else inherited)
        totals.update({line: call.self_us} if line else {})
    return totals
