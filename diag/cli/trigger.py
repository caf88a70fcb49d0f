from pathlib import Path

import click

from diag.units import for_log


@click.command("trigger")
@click.argument("run", type=click.Path(path_type=Path))
def command(run: Path) -> None:
    """Ask the job that `diag run` is following to trace its next steps. RUN is its run folder."""
    from diag.api.jobs import trigger

    click.echo(for_log(trigger(run)))
