"""What --try-fixes tried, and the best that it verified."""

from collections.abc import Iterator

from diag.report.blocks import (
    NO_VALUE,
    Block,
    Cell,
    Code,
    Heading,
    Paragraph,
    Table,
    time_cell,
)
from diag.results import Results
from diag.units import duration

_ANSWERS = {True: "yes", False: "no", None: NO_VALUE}


def trials(results: Results) -> Iterator[Block]:
    if not results.tried_fixes:
        return
    yield Heading("Fixes tried")
    rows = [
        [
            Cell(f"{trial.change} ({trial.run})" if len(results.runs) > 1 else trial.change),
            *map(time_cell, (trial.baseline_us, trial.predicted_us, trial.measured_us)),
            *map(Cell, (trial.verdict, _ANSWERS[trial.finding_gone], _ANSWERS[trial.outputs_match])),
            Cell(f"{trial.relative_error:.0e}" if trial.relative_error else NO_VALUE),
        ]
        for trial in results.trials
    ]
    yield Table(["fix", "before", "predicted", "measured", "verdict", "finding gone", "outputs match", "error"], rows)
    yield from map(Paragraph, _remarks(results))
    if results.recommendation:
        yield Code(results.recommendation.code)


def _remarks(results: Results) -> list[str]:
    lines = [f"{trial.change}: {trial.error}" for trial in results.trials if trial.error]
    lines += [
        f"{trial.change} is faster, but is not recommended: "
        f"its outputs {'differ' if trial.outputs_match is False else 'could not be compared'}."
        for trial in results.trials
        if trial.verdict == "faster" and not trial.outputs_match
    ]
    best = results.recommendation
    if best is None:
        return [
            *lines,
            "Nothing helped." if results.trials else "Nothing to try: no finding has a remedy that needs no edit.",
        ]
    speedup = best.baseline_us / best.measured_us
    gain = f"from {duration(best.baseline_us)} to {duration(best.measured_us)} ({speedup:.2f}x)"
    lines += [f"Beware: {caveat}." for caveat in best.caveats]
    return [
        *lines,
        f"Best verified: {best.run} with {' and '.join(best.changes)}, {gain}. Paste this after building the model:",
    ]
