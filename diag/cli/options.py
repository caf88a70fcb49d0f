"""Options that several commands share."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from diag.gpus import GPUS
from diag.recording.options import CHOICES, PIPELINES, Options

F = TypeVar("F", bound=Callable[..., Any])
_DEFAULTS = Options()
POSITIVE = click.IntRange(min=1)


def _all(*options: Callable[[F], F]) -> Callable[[F], F]:
    def add(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return add


def comma_list(text: str | None) -> list[str]:
    return [item.strip() for item in (text or "").split(",") if item.strip()]


def _codes(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> list[str]:
    if not values:
        return []
    from diag.rules.catalogue import entry

    return [entry(code).code for value in values for code in comma_list(value)]


output_options = _all(
    click.option("--json", "as_json", is_flag=True, help="Print one JSON document; all else goes to stderr."),
    click.option("--out", metavar="DIR", help="The run folder.  [default: a new one in diag-runs/]"),
    click.option(
        "--fail-on", metavar="CODE,...", multiple=True, callback=_codes, help="Exit with 1 on these findings."
    ),
)
backends_option = click.option(
    "--backends",
    "-b",
    default="eager",
    show_default=True,
    metavar="A,B",
    help="The first is the baseline. `diag doctor` lists them.",
)
simulate_option = click.option(
    "--simulate", metavar="GPU", help=f"Run on a simulated GPU: {', '.join(GPUS)}. 2xa100 gives two."
)
peaks_option = click.option(
    "--peaks", metavar="NAME=N,...", help="The device's TFLOP/s and GB/s, as in bfloat16=989,bandwidth=3350."
)
shape_options = _all(
    click.option("--batch-size", type=POSITIVE, metavar="N"),
    click.option("--seq-len", type=POSITIVE, metavar="N"),
    click.option("--dtype", metavar="NAME", help="float32, float16 or bfloat16."),
)
target_options = _all(
    click.option(
        "--device", metavar="NAME", help="cpu, cuda, cuda:N, xpu, mps or mtia.  [default: cuda, where there is one]"
    ),
    click.option("--task", type=click.Choice(CHOICES["task"]), help="[default: forward]"),
    click.option("--seed", type=int, help="For weights and inputs.  [default: 0]"),
    click.option("--tf32", type=click.Choice(CHOICES["tf32"]), help="[default: as torch has it]"),
    click.option("--mark-step", is_flag=True, help="Call cudagraph_mark_step_begin() before each step."),
    click.option("--random-weights", is_flag=True, help="hf: and diffusers: need only the config."),
    click.option("--trust-remote-code", is_flag=True, help="Let a hub model run its own code."),
    click.option("--padded", is_flag=True, help="hf: use a padded attention mask."),
    click.option(
        "--new-tokens", type=POSITIVE, metavar="N", help=f"hf: to generate.  [default: {_DEFAULTS.new_tokens}]"
    ),
    click.option("--static-cache", is_flag=True, help="hf: generate with a static KV cache."),
    click.option(
        "--pipeline", type=click.Choice(PIPELINES), metavar="KIND", help=f"diffusers: {', '.join(PIPELINES)}."
    ),
    click.option("--controlnet", metavar="NAME", help="diffusers: a ControlNet to add."),
    click.option(
        "--inference-steps", type=POSITIVE, metavar="N", help=f"diffusers.  [default: {_DEFAULTS.inference_steps}]"
    ),
    click.option("--image-size", type=POSITIVE, metavar="N", help="hf: and diffusers: the side in pixels."),
    click.option(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help=f"For each stage of a backend.  [default: {_DEFAULTS.timeout:.0f}]",
    ),
)
sync_options = _all(
    click.option("--sync", type=click.Choice(CHOICES["sync"]), help="step measures latency.  [default: round]"),
    click.option("--cold-cache", is_flag=True, help="Compile with an empty cache."),
)
timing_options = _all(
    sync_options,
    peaks_option,
    click.option("--schedule", type=click.Choice(CHOICES["schedule"]), help="[default: interleaved]"),
    click.option("--rounds", type=POSITIVE, metavar="N", help="Timing rounds.  [default: until the verdict settles]"),
)
window_options = _all(
    click.option("--steps", type=POSITIVE, metavar="N", help="Divide a trace that has no markers into N steps."),
    click.option(
        "--window",
        type=click.Choice(["steps", "range", "all"]),
        default="steps",
        help="range: without the time between ranges. all: the whole trace as one.",
    ),
    click.option("--nsys", metavar="PATH", help="The nsys program."),
)
ranges_option = click.option(
    "--step", multiple=True, metavar="NAME", help="The range that marks a step. Repeat it to compare ranges."
)
