import numpy as np

from diag.rules.rule import Rule, Verdicts
from diag.rules.run_data import RunData
from diag.units import duration, plural

RULE = Rule(
    code="warmup-in-trace",
    meaning="Compilation, module loading or the profiler's own start-up falls inside the traced steps.",
    evidence="Over 5% of a step. Such steps are kept out of the typical step where others remain.",
    fix="Run a few steps before recording, as with torch.profiler.schedule(warmup=...).",
)


def find(data: RunData) -> Verdicts:
    steps = data.steps
    if not steps.is_warm_up.any():
        return
    windows = steps.windows.take(np.flatnonzero(steps.is_warm_up))
    words = {"profiler": "the profiler's own work", "compile": "compilation or module loading"}
    spent = {
        words[name]: steps.attribution.host_thread[name].within(windows.marker_start, windows.marker_end).sum() / 1e3
        for name in words
    }
    what = " and ".join(f"{duration(us)} of {name}" for name, us in spent.items() if us > 0.05 * sum(spent.values()))
    if steps.is_warm_up.all():
        message = f"The figures include {what}: no step is free of it."
    elif data.evidence.trace:
        return  # in our own trace, dropping such per step is routine
    else:
        message = (
            f"{len(windows)} of {plural(len(steps.windows), 'step')} held {what}, and the typical step leaves that out."
        )
    yield RULE.finding(message)
