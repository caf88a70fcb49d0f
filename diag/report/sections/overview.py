"""The runs side by side."""

from collections.abc import Iterator

from diag.report import charts, page_data
from diag.report.blocks import Block, Cell, Figure, Heading, Medium, Paragraph, Table, time_cell
from diag.report.wording import cause_words, detailed_runs, main_causes, part_label, with_kinds
from diag.results import PARTS, SAME_WITHIN, Comparison, Results, Run
from diag.units import duration, plural

MAX_DISTRIBUTIONS = 8


def split(results: Results) -> Iterator[Block]:
    runs = [run for run in with_kinds(results.runs) if run.time_us() is not None and not run.simulated]
    if not runs:
        return
    yield Heading("Where a step goes")
    if drawn := charts.stacked(runs):
        yield Figure("bars", drawn)
    if not results.sweep:
        yield _parts("backend" if results.command == "profile" else "run", runs)


def _parts(label: str, runs: list[Run]) -> Table:
    parts = [part for part in PARTS if any(run.step and run.step.parts()[part] for run in runs)]
    rows = [
        [
            *(Cell(run.name), time_cell(run.time_us())),
            Cell(
                "{} to {}".format(*map(duration, run.timing.ci_us)) if run.timing and run.timing.rounds_us[1:] else ""
            ),
            *(time_cell(run.step.parts()[part] if run.step else None) for part in parts),
            time_cell(run.step.residual_us if run.step and run.timing else None, signed=True),
        ]
        for run in runs
    ]
    return Table([label, "step", "95% interval", *map(part_label, parts), "unexplained"], rows)


def differences(results: Results) -> Iterator[Block]:
    for comparison in (comparison for comparison in results.comparisons if not comparison.unlike):
        yield Heading(f"From {comparison.baseline} to {comparison.candidate}")
        yield Paragraph(f"{_difference(comparison)} {comparison.summary}".strip())
        if not (causes := main_causes(comparison)):
            continue
        what = "the host thread's time" if comparison.view == "host" else "each part of the step"
        yield Paragraph(f"These changes in {what} add up to the difference.", "aside")
        yield Figure("waterfall", charts.waterfall(comparison))
        rows = [
            [
                *(Cell(cause_words(cause.name, comparison.view)), time_cell(cause.delta_us, signed=True)),
                *(Cell(f"±{duration(cause.margin_us)}" if cause.margin_us else ""), Cell(cause.detail)),
            ]
            for cause in causes
        ]
        header = ["cause", "change", "margin", "detail"]
        yield Table(header, rows, ("cause", "detail"), flowing_column="detail", media=Medium.TEXT)


def _difference(comparison: Comparison) -> str:
    text = f"The difference is {duration(comparison.delta_us, signed=True)} per step"
    if comparison.ci_us:
        text += ", with a 95% interval from {} to {}".format(*(duration(us, signed=True) for us in comparison.ci_us))
    if comparison.verdict != "same":
        return f"{text}."
    if comparison.ci_us and comparison.ci_us[0] <= 0 <= comparison.ci_us[1]:
        return f"{text}. That is within noise."
    return f"{text}. That is under {SAME_WITHIN:.0%}, by which two identical processes can differ."


def timelines(results: Results) -> Iterator[Block]:
    drawn = page_data.drawn_runs(results)
    if drawn:
        yield Heading("Timeline")
        yield Figure("timelines", [run.name for run in drawn])
    if left_out := sum(bool(run.timeline) for run in results.runs) - len(drawn):
        yield Paragraph(
            f"The page has no room for {plural(left_out, 'more timeline')}. Analyse a trace alone to see it.", "aside"
        )


def distributions(results: Results) -> Iterator[Block]:
    if spread := charts.distributions(detailed_runs(results, MAX_DISTRIBUTIONS)):
        yield Heading("Timing distribution")
        key = "Each dot is a timing round, or a typical step of a trace. The line is the reported time."
        yield Paragraph(f"{key} The scale starts at zero.", "aside")
        yield Figure("distributions", spread)
