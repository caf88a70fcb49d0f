"""Notes, the method in a few lines, and versions."""

from collections.abc import Iterator

from diag.report.blocks import (
    Block,
    Heading,
    Medium,
    Paragraph,
)
from diag.results import Results

MAX_ENVIRONMENTS = 8
_TIMING = (
    "Step times are medians of rounds with no profiler attached. The split comes from a trace, less the profiler's "
    "measured overhead. What the two disagree by is the residual."
)
_PARTS = (
    "Kernel, communication, memory: the device is computing, only communicating, or only copying. On a CPU, kernel is "
    "time inside computing operators. Launch: the GPU is idle and its next work has been asked for. Host: it is idle "
    "and nothing has been asked for. Unknown: the trace does not say."
)


def footer(results: Results) -> Iterator[Block]:
    yield Heading("Method and versions", media=Medium.PAGE)
    yield from (Paragraph(note, "note") for note in _notes(results))
    if any(run.timing for run in results.runs):
        yield Paragraph(_TIMING, media=Medium.PAGE)
    if any(run.step and not run.simulated for run in results.runs):
        yield Paragraph(_PARTS, media=Medium.PAGE)
    for run in results.runs[: 1 if results.sweep else MAX_ENVIRONMENTS]:
        if run.environment:
            described = "; ".join(f"{name} {value}" for name, value in run.environment.items())
            yield Paragraph(f"{run.name}: {described}", "aside", media=Medium.PAGE)
    if described := setting(results):
        yield Paragraph(described, "aside", media=Medium.TEXT)
    yield Paragraph(f"diag {results.diag_version}, {results.created}", "aside", media=~Medium.TERMINAL)


def _notes(results: Results) -> list[str]:
    lines = list(results.notes)
    for note in dict.fromkeys(note for run in results.runs for note in run.notes):
        owners = [run.name for run in results.runs if note in run.notes]
        lines.append(note if len(owners) == len(results.runs) or len(owners) > 3 else f"{', '.join(owners)}: {note}")
    return lines


def setting(results: Results) -> str:
    devices = dict.fromkeys(run.device for run in results.runs if run.device)
    versions = dict.fromkeys(f"torch {run.environment['torch']}" for run in results.runs if "torch" in run.environment)
    return ", ".join([*devices, *versions])
