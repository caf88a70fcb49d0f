from typing import Any

import click
from click.core import ParameterSource

from diag.cli import options, output
from diag.cli.settings import without_overruled
from diag.errors import DiagError
from diag.invocation import hide_last_arguments, hide_values_of
from diag.recording.options import DIFFUSERS_PREFIX, HF_PREFIX


class _WithProgram(click.Command):
    """click forgets where `--` stood, and here it separates nsys's flags from the program."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        cut = args.index("--") if "--" in args else len(args)
        ctx.meta["program"] = args[cut + 1 :]
        return super().parse_args(ctx, args[:cut])


@click.command("nsys", cls=_WithProgram, context_settings={"ignore_unknown_options": True})
@click.argument("rest", nargs=-1, type=click.UNPROCESSED, metavar="[TARGET] [NSYS_FLAGS] [-- PROGRAM ARGS]")
@click.option(
    "--backends", default="eager", metavar="A,B", help="For a TARGET: the backends to capture.  [default: eager]"
)
@click.option("--dry-run", is_flag=True, help="Print the nsys command, and run nothing.")
@click.option("--range", "capture_range", metavar="NAME", help="For a PROGRAM: record only inside this NVTX range.")
@options.ranges_option
@options.window_options
@options.shape_options
@options.target_options
@options.sync_options
@options.output_options
@click.pass_context
def command(
    ctx: click.Context, /, rest: tuple[str, ...], dry_run: bool, as_json: bool, fail_on: list[str], **settings: Any
) -> int:
    """Capture TARGET's steps after warm-up, or any PROGRAM, under Nsight Systems, and diagnose the capture.

    Flags that diag does not know go to `nsys profile`.
    """
    from diag.api import nsys

    program, flags = ctx.meta["program"], list(rest)
    target = None if program else _take_target(flags)
    for_program = without_overruled({name: settings.pop(name) for name in ("capture_range", "step", "steps", "window")})
    shared: dict[str, Any] = {name: settings.pop(name) for name in ("out", "nsys")} | {"flags": flags}
    if program and flags and not flags[0].startswith("-"):
        raise DiagError("Give a TARGET or a program after --, not both.")
    typed = [name for name in for_program if ctx.get_parameter_source(name) == ParameterSource.COMMANDLINE]
    if target and set(typed) - {"window"}:
        raise DiagError("--range, --step and --steps are for a program. With a TARGET, diag marks the steps itself.")
    if dry_run:
        del shared["out"]
        click.echo(
            "\n".join(nsys.dry_run(target, program, capture_range=for_program["capture_range"], **shared, **settings))
        )
        return 0
    hide_last_arguments(len(program[1:]))
    hide_values_of(flags)
    if target is None:
        results = nsys.capture_program(program, timeout=settings["timeout"], **shared, **for_program)
    else:
        with output.progress() as progress:
            results = nsys.capture_target(target, progress=progress, **shared, **settings)
    return output.conclude(results, as_json, fail_on)


def _take_target(words: list[str]) -> str:
    for word in words:
        if not word.startswith("-") and (word.endswith(".py") or word.startswith((HF_PREFIX, DIFFUSERS_PREFIX))):
            words.remove(word)
            return word
    raise DiagError("Give a TARGET (model.py, hf:NAME), or a program after --.")
