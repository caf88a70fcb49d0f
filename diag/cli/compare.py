import re
from typing import Any

import click

from diag.cli import options, output
from diag.cli.settings import without_overruled
from diag.errors import suggest
from diag.gates import MEASURES


def _share(text: str) -> float:
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*(%?)", text.strip())
    if not found or (not found[2] and 0 < float(found[1]) < 2):  # 0.1 or 1.1 could mean 10%
        raise click.BadParameter("give a percentage, such as 10%.")
    return float(found[1]) / 100


def _slowdown(ctx: click.Context, param: click.Parameter, text: str | None) -> float | None:
    return None if text is None else _share(text)


def _increases(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> dict[str, float]:
    limits = {}
    for item in (item for value in values for item in options.comma_list(value)):
        measure, _, limit = (part.strip() for part in item.partition("="))
        if measure not in MEASURES:
            raise click.BadParameter(f"there is no measure '{measure}'. {suggest(measure, MEASURES)}")
        if limit not in ("", "0") and not limit.endswith("%"):  # 5 could mean five launches
            raise click.BadParameter(f"give a percentage, such as {measure}=5%.")
        limits[measure] = _share(limit or "0")
    return limits


@click.command("compare")
@click.argument("baseline", metavar="A")
@click.argument("candidate", metavar="B")
@click.option(
    "--max-slowdown", callback=_slowdown, metavar="10%", help="Exit with 1 if B is clearly slower by more than this."
)
@click.option(
    "--max-increase",
    multiple=True,
    callback=_increases,
    metavar="launches=0%,...",
    help="Exit with 1 if B's launches, syncs or memory rose by more than this.",
)
@click.option("--step", metavar="NAME", help="The range that marks a step.")
@options.window_options
@options.output_options
def command(
    baseline: str,
    candidate: str,
    max_slowdown: float | None,
    max_increase: dict[str, float],
    as_json: bool,
    out: str | None,
    fail_on: list[str],
    **settings: Any,
) -> int:
    """Explain how B differs from A. Each is a run folder, a results file or a trace."""
    from diag import compare
    from diag.api.saving import NewFolder

    with output.reading_progress() as progress:
        results = compare(
            baseline, candidate, out=out or NewFolder("compare"), progress=progress, **without_overruled(settings)
        )
    return output.conclude(results, as_json, fail_on, max_slowdown, max_increase)
