"""What kind of model a run had, for the trials that suit only some."""

from diag.results import Finding, Run


def is_module(run: Run) -> bool:
    return run.environment.get("model") != "function"


def is_transformers(run: Run) -> bool:
    return "transformers model" in run.environment


def generates_with_transformers(run: Run, finding: Finding) -> bool:
    return is_transformers(run) and run.environment.get("task") == "generate"
