"""Notes, the method in a few lines, and versions."""

from collections.abc import Iterator

from diag.report.blocks import (
    Block,
    Heading,
    Medium,
    Paragraph,
)
from diag.report.wording import notes_of_runs
from diag.results import Results

MAX_ENVIRONMENTS = 8
_TIMING = (
    "Step times are medians of timing rounds, with no profiler attached. The breakdown comes from a trace, less the "
    "profiler's measured overhead. The difference that remains between the two is shown as unexplained."
)
_PARTS = (
    "Kernel, communication and copies are the times in which the device computes, only communicates, or only copies. "
    "On a CPU, kernel time is the time inside operators that compute. In launch time, the GPU is idle and its next "
    "work has been launched. In host time, it is idle and nothing has been launched. Unknown is idle time that the "
    "trace does not explain."
)


def footer(results: Results) -> Iterator[Block]:
    yield Heading("Notes, method and versions", media=Medium.PAGE | Medium.MARKDOWN)
    yield from (Paragraph(note, "note", media=~Medium.TERMINAL) for note in notes_of_runs(results))
    if any(run.timing for run in results.runs):
        yield Paragraph(_TIMING, media=Medium.PAGE)
    if any(run.step and not run.simulated for run in results.runs):
        yield Paragraph(_PARTS, media=Medium.PAGE)
    for run in results.runs[: 1 if results.sweep else MAX_ENVIRONMENTS]:
        if run.environment:
            described = "; ".join(f"{name} {value}" for name, value in run.environment.items())
            yield Paragraph(f"{run.name}: {described}", "aside", media=Medium.PAGE)
    yield Paragraph(f"diag {results.command} {results.target}", "aside", media=Medium.MARKDOWN)
    yield Paragraph(setting(results), "aside", media=Medium.TEXT)
    yield Paragraph(f"diag {results.diag_version}, {results.created}", "aside", media=~Medium.TERMINAL)


def setting(results: Results) -> str:
    devices = dict.fromkeys(run.device for run in results.runs if run.device)
    versions = dict.fromkeys(f"torch {run.environment['torch']}" for run in results.runs if "torch" in run.environment)
    return ", ".join([*devices, *versions])
