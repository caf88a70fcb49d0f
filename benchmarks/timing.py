"""Whether live timing, attribution and verdicts recover what was planted."""

import statistics
import time
from collections import Counter
from collections.abc import Iterator

import diag
from benchmarks.measuring import BARE_LOOP, DIAG, MODELS, SAMPLES, Figure, Workshop, within
from diag.results import NOISE

_PLANTED = MODELS / "planted.py"
_RUNS = 20
_REPEATS = 5
_SETTLE_S = 0.05  # a lone loop has no neighbour whose threads still spin


def figures(shop: Workshop) -> Iterator[Figure]:
    seconds = shop.median_cost(3, *DIAG, "profile", SAMPLES / "mlp.py", "--device", "cpu").seconds
    yield Figure("`diag profile samples/mlp.py`", f"{seconds:.1f} s", "under 15 s", seconds < 15)
    for what, function, cause in (
        ("Python delay", "with_delay", "python"),
        ("matrix product", "with_product", "kernel"),
    ):
        pairs = [_recovered(shop, function, cause) for _ in range(_REPEATS)]
        yield _median_pair(f"A planted {what}, as the cause `{cause}`", pairs, 0.1)
    yield _median_pair("The median beside a bare loop", [_beside_bare_loop(shop) for _ in range(_REPEATS * 3)], 0.03)


def _median_pair(what: str, pairs: list[tuple[float, float]], share: float) -> Figure:
    errors = sorted(measured / expected - 1 for measured, expected in pairs)
    middle = next(pair for pair in pairs if pair[0] / pair[1] - 1 == statistics.median_low(errors))
    figure = within(what, *middle, share)
    spread = f"{figure.measured} (median of {len(pairs)}; {errors[0]:+.1%} to {errors[-1]:+.1%})"
    return Figure(what, spread, figure.target, figure.met)


def _recovered(shop: Workshop, function: str, cause: str) -> tuple[float, float]:
    """The cause's size, and what the plant's own stopwatch read in the same run."""
    out = shop.new_out()
    results = diag.profile(_PLANTED, backends=["eager", f"{_PLANTED}:{function}"], out=out, device="cpu")
    (log,) = out.glob("runs/2-*/worker.log")
    planted_us = statistics.median(
        float(line.split()[1]) for line in log.read_text().splitlines() if line.startswith("planted ")
    )
    return next(each.delta_us for each in results.comparisons[0].causes if each.name == cause), planted_us


def _beside_bare_loop(shop: Workshop) -> tuple[float, float]:
    """The bare loop runs a round before each of diag's."""
    bare_us: list[float] = []
    with shop.in_turns(*BARE_LOOP, _PLANTED) as bare_round:

        def before_stage(label: str, done: float | None) -> None:
            if label == "timing":
                bare_us.append(bare_round())
                time.sleep(_SETTLE_S)

        (run,) = diag.profile(_PLANTED, out=shop.new_out(), device="cpu", progress=before_stage).runs
    assert run.timing
    return run.timing.median_us, statistics.median(bare_us)


def verdicts(shop: Workshop) -> Iterator[Figure]:
    control: Counter[str] = Counter()
    slowed: Counter[str] = Counter()
    for _ in range(_RUNS):
        backends = ["eager", "eager", f"{_PLANTED}:a_tenth_slower"]
        same, slower = diag.profile(_PLANTED, backends=backends, out=shop.new_out(), device="cpu").comparisons
        control[same.verdict] += 1
        control["no cause"] += all(cause.name == NOISE for cause in same.causes)
        slowed[slower.verdict] += 1
    for what, right in (
        ('Eager against eager is "same"', control["same"]),
        ("Eager against eager has no named cause", control["no cause"]),
        ('A planted 10% is "slower"', slowed["slower"]),
    ):
        yield Figure(what, f"{right} of {_RUNS} runs", f"at least {_RUNS - 1}", right >= _RUNS - 1)
