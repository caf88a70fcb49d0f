"""What the clock on every step costs, whether start-up adds up, and whether the advice on it works."""

import statistics
import sys
from collections.abc import Iterator

import diag
from benchmarks.measuring import DIAG, MODELS, SAMPLES, Figure, Workshop, within

_STEP_US, _WIDTH = 5000, 768
_PAIRS, _TURNS, _SKIPPED_TURNS = 7, 40, 4
_START_UP_FAULTS = ("repeated-block", "dynamic-shape", "cache-bypassed", "cache-disabled", "cache-empty")


def clock(shop: Workshop) -> Iterator[Figure]:
    """Two processes differ by more than 1% anyway, so the clock's two parts are also measured by themselves."""
    pairs = [_in_turns(shop, _WIDTH, 20, "wall") for _ in range(_PAIRS)]
    slowdowns = sorted(statistics.median(watched / plain - 1 for plain, watched in turns) for turns in pairs)
    step_ms = statistics.median(plain for turns in pairs for plain, _ in turns) / 1e3
    slowdown = statistics.median(slowdowns)
    measured = f"{slowdown:+.1%} (median of {_PAIRS} pairs; {slowdowns[0]:+.1%} to {slowdowns[-1]:+.1%})"
    yield Figure(f"Slowdown of a step of {step_ms:.1f} ms", measured, "under 1%", slowdown < 0.01)

    runs = (shop.cost(*DIAG, "run", "--on-demand", MODELS / "bypassed_clock.py", _WIDTH) for _ in range(_PAIRS))
    step_us, hooks_us = map(statistics.median, zip(*(map(float, run.output.split()[:2]) for run in runs), strict=True))
    other_threads = _in_turns(shop, _WIDTH, 100, "other-threads")
    thread_share = statistics.median(watched - plain for plain, watched in other_threads) / step_us
    share = hooks_us / _STEP_US + thread_share
    measured = f"{share:.1%} ({hooks_us:.0f} µs in the hooks, {thread_share:.1%} in the hidden thread)"
    yield Figure("The clock's own work, as a share of 5 ms", measured, "under 1%", share < 0.01)


def _in_turns(shop: Workshop, *arguments: object) -> list[tuple[float, float]]:
    script = (MODELS / "clocked.py", *arguments)
    with (
        shop.in_turns(sys.executable, *script) as plain,
        shop.in_turns(*DIAG, "run", "--on-demand", *script) as watched,
    ):
        return [(plain(), watched()) for _ in range(_TURNS)][_SKIPPED_TURNS:]


def start_up(shop: Workshop) -> Iterator[Figure]:
    for name in ("mlp", "vit"):
        for cache, is_cold in (("cold", True), ("warm", False)):
            for _ in range(1 if is_cold else 2):
                run = diag.profile(
                    SAMPLES / f"{name}.py", backends="compile", out=shop.new_out(), cold_cache=is_cold
                ).runs[0]
            assert run.start_up and run.timing and run.timing.first_call_us
            # `first_steps` is whatever is left, so one steady step stands in for it.
            named_us = sum(us for stage, us in run.start_up.first_call_stages_us.items() if stage != "first_steps")
            what = f"{name}, {cache} cache: the stages and one step, against the first call"
            yield within(what, (named_us + run.timing.median_us) / 1e6, run.timing.first_call_us / 1e6, 0.1, "s")
    for fault in _START_UP_FAULTS:
        yield _advice(shop, fault)


def _advice(shop: Workshop, fault: str) -> Figure:
    """Advice on the cache shows in the second run that follows it. The other advice shows with an empty cache."""

    def run(cache: str, *arguments: str) -> tuple[float, str | None]:
        out, variable = shop.new_out(), f"TORCHINDUCTOR_CACHE_DIR={shop.folder / f'{fault}-{cache}'}"
        printed = shop.cost("env", variable, *DIAG, "run", "--out", out, MODELS / "slow_start.py", fault, *arguments)
        causes = [found.cause for found in diag.load(out).runs[0].findings if found.code == "slow-start"]
        start_up = diag.load(out).runs[0].start_up
        assert start_up and start_up.functions, "the advice must not turn compiling off"
        return float(printed.output.partition("\n")[0]), next(iter(causes), None)

    before_s, cause = run("a")
    if fault in ("cache-bypassed", "cache-disabled"):
        before_s = run("a")[0]
        run("a", "fixed")
    after_s, _ = run("a" if fault.startswith("cache") else "b", "fixed")
    measured = f"found {cause}; the first five steps went from {before_s:.1f} s to {after_s:.1f} s"
    return Figure(f"slow-start: {fault}", measured, "found, and faster", cause == fault and after_s < 0.9 * before_s)
