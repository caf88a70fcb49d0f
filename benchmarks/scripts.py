"""Whether `diag run` recovers a loader's delay, and what it costs outside the traced steps."""

import statistics
import sys
from collections.abc import Iterator

import diag
from benchmarks.measuring import DIAG, MODELS, Figure, Workshop, within

_SCRIPT = MODELS / "training.py"
_DELAY_MS = 10
_PAIRS = 9
_TURN_STEPS, _TIMED_STEPS = 5, 300
_TIMED_TURNS, _LATER_TURNS = slice(3, 58), slice(70, 125)


def figures(shop: Workshop) -> Iterator[Figure]:
    out = shop.new_out()
    printed = shop.cost(*DIAG, "run", "--out", out, _SCRIPT, "--delay-ms", _DELAY_MS).output
    step = diag.load(out).runs[0].step
    assert step
    waited_us = float(printed.partition("\n")[0])
    yield within(
        "A planted loader delay, beside the script's own stopwatch", step.phases_us["data loading"], waited_us, 0.1
    )

    pairs = [_ratios(shop) for _ in range(_PAIRS)]
    for what, turns, limit in (
        ("in the timed steps", _TIMED_TURNS, 0.02),
        ("after the traced steps", _LATER_TURNS, 0.01),
    ):
        slowdowns = sorted(statistics.median(ratios[turns]) - 1 for ratios in pairs)
        slowdown = statistics.median(slowdowns)
        measured = f"{slowdown:+.1%} (median of {_PAIRS} pairs; {slowdowns[0]:+.1%} to {slowdowns[-1]:+.1%})"
        yield Figure(f"Slowdown {what}", measured, f"under {limit:.0%}", slowdown < limit)


def _ratios(shop: Workshop) -> list[float]:
    """For each turn, the script's step under diag over its step under plain Python."""
    script = (_SCRIPT, "--turn", _TURN_STEPS, "--steps", (_LATER_TURNS.stop + 1) * _TURN_STEPS)
    with (
        shop.in_turns(sys.executable, *script) as plain,
        shop.in_turns(*DIAG, "run", "--timed", _TIMED_STEPS, *script) as watched,
    ):
        return [watched() / plain() for _ in range(_LATER_TURNS.stop)]
