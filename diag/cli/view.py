from pathlib import Path

import click


@click.command("view")
@click.argument("run", type=click.Path(path_type=Path))
@click.option("--port", type=click.IntRange(0, 65535), default=0, metavar="N", help="The port.  [default: a free one]")
@click.option("--perfetto", is_flag=True, help="Instead, write the traces for Perfetto, with gap causes and findings.")
def command(run: Path, port: int, perfetto: bool) -> None:
    """Open RUN, a run, a trace or a folder of them, in TensorBoard, on this machine only. Ctrl-C stops it."""
    from diag.api import viewers

    if perfetto:
        click.echo("\n".join(f"Open at https://ui.perfetto.dev: {file}" for file in viewers.write_perfetto(run)))
        return
    with viewers.tensorboard(run, port) as server:
        click.echo(f"TensorBoard: {server.address}#diag")
        click.echo("The DIAG tab works offline. PYTORCH_PROFILER loads its charts from the internet. Ctrl-C stops it.")
        server.wait()
