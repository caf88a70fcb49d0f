"""What kind of model a run had, for the trials and the advice that suit only some."""

import shlex

from diag.results import Finding, Run


def is_module(run: Run) -> bool:
    return run.environment.get("model") != "function"


def is_transformers(run: Run) -> bool:
    return "transformers model" in run.environment


def generates_with_transformers(run: Run, finding: Finding) -> bool:
    return is_transformers(run) and run.environment.get("task") == "generate"


def with_backend_to_try(fix: str, run: Run, backend: str) -> str:
    """A script or a trace has no backends to choose from."""
    if not run.backend or backend in run.backend.split("+"):
        return fix
    changed = backend if run.backend == "eager" else f"{backend}+{run.backend}"
    return f"{fix} `--backends {shlex.quote(f'{run.backend},{changed}')}` tries it."
