import os
import signal
import sys

import click

from diag.cli import options, output
from diag.invocation import hide_last_arguments
from diag.recording.plan import StepPlan


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module, as with python -m.")
@click.option(
    "--step",
    metavar="WHAT",
    help="What marks a step: 'optimizer', 'module', or the name of a class or function.  [default: detected]",
)
@click.option(
    "--warmup",
    type=options.POSITIVE,
    default=StepPlan.warmup,
    metavar="N",
    help=f"Warm-up steps to skip.  [default: {StepPlan.warmup}]",
)
@click.option(
    "--timed",
    type=click.IntRange(min=0),
    default=StepPlan.timed,
    metavar="N",
    help=f"Steps to time.  [default: {StepPlan.timed}]",
)
@click.option(
    "--traced",
    type=options.POSITIVE,
    default=StepPlan.traced,
    metavar="N",
    help=f"Steps to trace.  [default: {StepPlan.traced}]",
)
@click.option(
    "--max-events",
    type=options.POSITIVE,
    metavar="N",
    help="Maximum number of profiler events in one trace.  [default: based on the script's memory use]",
)
@click.option(
    "--stop",
    is_flag=True,
    help="End the script as soon as diag has measured it. The script's own clean-up and saving do not run.",
)
@options.simulate_option
@options.output_options
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def command(
    script: str,
    arguments: tuple[str, ...],
    is_module: bool,
    step: str | None,
    warmup: int,
    timed: int,
    traced: int,
    max_events: int | None,
    stop: bool,
    simulate: str | None,
    as_json: bool,
    out: str | None,
    fail_on: list[str],
) -> int:
    """Run SCRIPT as Python would, and diagnose its steps. diag's options come before SCRIPT.

    \b
    With torchrun:  torchrun --nproc-per-node 8 -m diag run --out RUN train.py
              then: diag analyze RUN
    """
    from diag.api.in_script import run_script
    from diag.recording.launchers import rank_and_world

    hide_last_arguments(len(arguments))
    plan = StepPlan(warmup, timed, traced, max_events)
    results = run_script(
        script,
        arguments,
        is_module=is_module,
        step=step,
        plan=plan,
        stop=stop,
        simulate=simulate,
        out=out,
        output_to_stderr=as_json,
    )
    job = rank_and_world()
    speaks = job is None or job[0] == 0
    status = output.conclude(results, as_json and speaks, fail_on, quiet=not speaks, ran_script=True)
    if results.script_status == -signal.SIGINT and any(map(os.isatty, (0, 1, 2))):
        # A shell leaves its loop after Ctrl-C only if the command died of the signal.
        sys.stdout.flush()
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    return status
