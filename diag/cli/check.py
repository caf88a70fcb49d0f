from typing import Any

import click

from diag.cli import options, output


@click.command("check")
@click.argument("target")
@options.shape_options
@options.simulate_option
@options.target_options
@options.output_options
def command(target: str, as_json: bool, fail_on: list[str], **settings: Any) -> int:
    """Find TARGET's graph breaks and recompiles, and predict its CUDA-graph problems.

    Nothing is timed. On the CPU, which is the default, no kernel is compiled either. With --simulate, the CUDA graphs
    are really recorded and replayed, and launches, syncs and peak memory are counted.
    """
    from diag import check

    with output.progress() as progress:
        results = check(target, progress=progress, **settings)
    return output.conclude(results, as_json, fail_on)
