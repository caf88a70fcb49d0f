import os
from pathlib import Path
from typing import Any

import click

from diag.cli import options, output
from diag.cli.settings import without_overruled


@click.command("analyze")
@click.argument("paths", nargs=-1, required=True, metavar="PATH...")
@options.ranges_option
@options.window_options
@click.option(
    "--memory-budget",
    "memory_budget_gb",
    type=click.FloatRange(min=0),
    metavar="GB",
    help="The memory for reading files in parallel.  [default: half of what is free]",
)
@options.peaks_option
@options.output_options
def command(paths: tuple[str, ...], as_json: bool, out: str | None, fail_on: list[str], **settings: Any) -> int:
    """Diagnose torch.profiler JSON, nsys exports and reports, folders of ranks, or a saved run."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # analysis multiplies no matrices, and NumPy starts sooner
    from diag import analyze
    from diag.api.saving import NewFolder

    with output.reading_progress() as progress:
        folder = out or NewFolder(Path(paths[0]).name.partition(".")[0])
        results = analyze(*paths, out=folder, progress=progress, **without_overruled(settings))
    return output.conclude(results, as_json, fail_on)
