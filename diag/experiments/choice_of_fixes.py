"""Which fixes are worth trying for a run's findings, and how to write them down for the user."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from diag.recording.backend_names import compile_arguments
from diag.recording.fixes import FIXES, compile_overrides, executor_of, setup_lines
from diag.results import Finding, Run


@dataclass(frozen=True)
class Use:
    codes: tuple[str, ...]
    prediction: str | None = None  # the predicted change that a trial puts to the test
    suits: Callable[[Run, Finding], bool] = lambda run, finding: True


def _is_transformers(run: Run, finding: Finding) -> bool:
    return "transformers model" in run.environment


def _is_module(run: Run) -> bool:
    return run.environment.get("model") != "function"


USES = {
    "no-grad": Use(("cudagraph-pending-backward",)),
    "mark-step": Use(("cudagraph-pending-backward",), suits=lambda run, finding: run.accelerator == "cuda"),
    "compile-forward": Use(("not-compiled",)),
    "dynamic-shapes": Use(
        ("recompile", "recompile-limit"),
        "recompile",
        lambda run, finding: finding.code == "recompile-limit" or bool(finding.per_step),
    ),
    "capture-scalars": Use(("graph-break",), "graph-break", lambda run, finding: finding.cause == "scalar-read"),
    "recompile-limit": Use(("recompile-limit",)),
    "sdpa": Use(("attention-not-fused",), suits=_is_transformers),
    "static-cache": Use(
        ("recompile", "recompile-limit", "cudagraph-dynamic-shapes", "cudagraph-output-overwritten"),
        suits=lambda run, finding: _is_transformers(run, finding) and run.environment.get("task") == "generate",
    ),
    "cuda-graphs": Use(
        ("launch-bound", "host-bound"),
        "cuda-graphs",
        lambda run, finding: run.accelerator == "cuda" and run.cuda_graphs is None,
    ),
    "tf32": Use(("tf32-off",)),
    "autocast": Use(
        ("float32-compute",), "autocast", lambda run, finding: _is_module(run) and finding.cause == "bfloat16"
    ),
    "channels-last": Use(
        ("layout-copies",), "channels-last", lambda run, finding: _is_module(run) and finding.cause == "convolution"
    ),
}


def fixes_for(run: Run, backend: str) -> list[str]:
    can_compile = executor_of(backend)[1] in ("eager", "torch_compile")
    return [
        name
        for name, use in USES.items()
        if (can_compile or FIXES[name].compile_with is None)
        and any(finding.code in use.codes and use.suits(run, finding) for finding in run.findings)
    ]


def predicted_gains_us(run: Run, fix: str) -> list[float]:
    """A trial graphs only the model, so that variant is the one to set beside it."""
    changes = {prediction.change for prediction in run.predictions}
    change = "cuda-graphs-model" if fix == "cuda-graphs" and "cuda-graphs-model" in changes else USES[fix].prediction
    return [prediction.gain_us for prediction in run.predictions if prediction.change == change]


def lines_to_paste(backend: str, fixes: Sequence[str], is_module: bool = True) -> str:
    lines = ["import torch", *setup_lines(backend, fixes)]
    name, module = executor_of(backend)
    arguments = compile_overrides(backend, fixes)
    if arguments is None and module == "torch_compile":
        arguments = compile_arguments(name)
    if arguments is not None:
        target = "model.forward" if is_module else "model"
        lines.append(f"{target} = torch.compile({', '.join([target, *(f'{k}={v!r}' for k, v in arguments.items())])})")
    if backend != name or module not in ("eager", "torch_compile"):
        lines.append(f"# Apply the rest of {backend} as before.")
    if any(FIXES[name].marks_steps for name in fixes):
        lines += ["# Before each step:", "torch.compiler.cudagraph_mark_step_begin()"]
    return "\n".join(lines)
