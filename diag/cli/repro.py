from pathlib import Path

import click


@click.command("repro")
@click.argument("run", type=click.Path(path_type=Path))
@click.option(
    "--out",
    required=True,
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="The folder to write the script and report to.",
)
@click.option(
    "--operator", metavar="NAME", help="Reproduce only this operator, from its input shapes, with none of your code."
)
def command(run: Path, out: Path, operator: str | None) -> None:
    """Write a script that reproduces RUN's result without diag, and a short report to share with it."""
    from diag.api.repro import write_repro

    click.echo("\n".join(map(str, write_repro(run, out, operator))))
