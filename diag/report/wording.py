"""Phrases that several sections share."""

import os
from collections.abc import Sequence

from diag.report.blocks import Cell
from diag.results import PARTS, Cause, Comparison, Finding, Prediction, Results, Run, Transfer
from diag.units import kernel_label

MINOR_CAUSE = 0.02  # of the largest; smaller causes are added up as one
CANCELLING = 0.02  # of the step


def main_causes(comparison: Comparison) -> list[Cause]:
    """For a verdict of "same" there are none, unless real changes in host work cancel out."""
    drifting = ("kernel", "residual")
    real = any(
        abs(c.delta_us) > CANCELLING * comparison.baseline_us for c in comparison.causes if c.name not in drifting
    )
    if comparison.verdict == "same" and not real:
        return []
    largest = max((abs(cause.delta_us) for cause in comparison.causes), default=0)
    minor = [cause for cause in comparison.causes if abs(cause.delta_us) < MINOR_CAUSE * largest]
    if len(minor) < 2:
        return comparison.causes
    rest = Cause(name="other", delta_us=sum(c.delta_us for c in minor), detail=", ".join(c.name for c in minor))
    return [cause for cause in comparison.causes if cause not in minor] + [rest]


def shown_parts(runs: list[Run]) -> list[str]:
    """Leaves out the parts that are nothing in every run."""
    steps = [run.step for run in runs if run.step]
    return [part for part in PARTS if any(step.parts()[part] > 0.0005 * step.wall_us for step in steps)]


def short_path(file: str) -> str:
    here = os.getcwd() + os.sep
    return file.removeprefix(here)


def place(at: Finding | Prediction | Transfer) -> str:
    return f"{short_path(at.file)}:{at.line}" if at.file else ""


def name_cell(name: str) -> Cell:
    return Cell(kernel_label(short_path(name), 110), whole=name)


def some_of(items: Sequence[str], limit: int) -> str:
    if len(items) <= limit + 1:
        return ", ".join(items)
    return f"{', '.join(items[:limit])} and {len(items) - limit} more"


def detailed_runs(results: Results, limit: int) -> list[Run]:
    """All of a profile's backends. Of many traces, the straggler and the first few."""
    runs = [run for run in results.runs if run.time_us() is not None or run.counts]
    if len(runs) <= limit or results.command == "profile":
        return runs
    chosen = sorted(runs, key=lambda run: not run.has("straggler-rank"))[:limit]
    return [run for run in runs if any(run is other for other in chosen)]
