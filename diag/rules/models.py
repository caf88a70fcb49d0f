"""What kind of model a run had, for the trials and the advice that suit only some."""

from diag.results import Finding, Run

_RUN_THE_MODEL_AS_CHANGED = ("eager", "compile", "reduce-overhead", "max-autotune", "cudagraph")


def is_module(run: Run) -> bool:
    return run.environment.get("model") != "function"


def is_transformers(run: Run) -> bool:
    return "transformers model" in run.environment


def generates_with_transformers(run: Run, finding: Finding) -> bool:
    return is_transformers(run) and run.environment.get("task") == "generate"


def with_backend_to_try(fix: str, run: Run, backend: str) -> str:
    """A script or a trace has no backends to choose from, and an exported model is beyond autocast's reach."""
    if run.backend not in _RUN_THE_MODEL_AS_CHANGED:
        return fix
    changed = backend if run.backend == "eager" else f"{backend}+{run.backend}"
    return f"{fix} `--backends {run.backend},{changed}` tries it."
