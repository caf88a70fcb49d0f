"""Phrases that several sections share."""

import os
from collections.abc import Sequence

from diag.report.blocks import Cell
from diag.results import NOISE, PARTS, Caller, Cause, Comparison, Finding, Prediction, Results, Run, Transfer
from diag.units import kernel_label


def main_causes(comparison: Comparison) -> list[Cause]:
    """None where the windows are not alike, or where nothing can be told from noise."""
    is_all_noise = all(cause.name == NOISE for cause in comparison.causes)
    return [] if comparison.unlike or (is_all_noise and comparison.verdict == "same") else comparison.causes


def with_kinds(runs: list[Run]) -> list[Run]:
    """Each run, or where its steps come in kinds, each kind."""
    shown = []
    for run in runs:
        shown += [run] if run.step_kind is None else []
        shown += [run.of_kind(kind) for kind in run.step_kinds]
    return shown


def shown_parts(runs: list[Run]) -> list[str]:
    """Leaves out the parts that are nothing in every run."""
    steps = [run.step for run in runs if run.step]
    return [part for part in PARTS if any(step.parts()[part] > 0.0005 * step.wall_us for step in steps)]


def short_path(file: str) -> str:
    here = os.getcwd() + os.sep
    return file.removeprefix(here)


def place(at: Caller | Finding | Prediction | Transfer) -> str:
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
