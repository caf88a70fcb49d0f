from typing import Any

import click

from diag.cli import options, output


def _sizes(ctx: click.Context, param: click.Parameter, text: str | None) -> list[int]:
    return [options.POSITIVE(item, param, ctx) for item in options.comma_list(text)]


@click.command("sweep")
@click.argument("target")
@options.backends_option
@click.option("--batch-size", callback=_sizes, metavar="N,...")
@click.option("--seq-len", callback=_sizes, metavar="N,...")
@click.option("--dtype", callback=lambda ctx, param, text: options.comma_list(text), metavar="NAME,...")
@click.option("--csv", metavar="FILE", help="Append a row to this file for each configuration and backend.")
@click.option(
    "--executor", type=click.Choice(["local", "slurm"]), default="local", help="Where the configurations run."
)
@click.option("--partition", metavar="NAME", help="With slurm: the partition.")
@click.option("--gpus", type=click.IntRange(min=0), metavar="N", help="With slurm: GPUs for each configuration.")
@click.option(
    "--time",
    "time_limit",
    type=options.POSITIVE,
    metavar="MINUTES",
    help="With slurm: time limit for each configuration.  [default: 60]",
)
@options.simulate_option
@options.target_options
@options.timing_options
@options.output_options
def command(target: str, as_json: bool, fail_on: list[str], **settings: Any) -> int:
    """Profile TARGET at every combination of batch size, sequence length and dtype.

    To resume an interrupted sweep, run the same command again.
    """
    from diag import sweep

    with output.progress() as progress:
        results = sweep(target, progress=progress, **settings)
    return output.conclude(results, as_json, fail_on)
