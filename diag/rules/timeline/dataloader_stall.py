import math

from diag.analysis.predict import Remedy
from diag.analysis.steps import Steps
from diag.rules.rule import Magnitude, Rule, Verdicts
from diag.rules.run_data import RunData
from diag.trace.names import Role
from diag.trace.timeline import Ints

RULE = Rule(
    code="dataloader-stall",
    meaning="The step waits for the DataLoader to produce a batch.",
    evidence="Idle time inside the DataLoader, where it is over 5% of the step.",
    fix="Raise num_workers, with persistent_workers=True, or prepare the data beforehand.",
)
LOADER_SHARE = 0.05


def find(data: RunData) -> Verdicts:
    steps, step = data.timed_work, data.step
    yield Magnitude(step.host_thread.dataloader_us)
    if not step.host.dataloader_us:
        data.require_operators()  # the loader's ranges come with them
    if step.host.dataloader_us <= LOADER_SHARE * step.wall_us:
        return

    def batches(of: Steps) -> Ints:
        return of.during(of.view.events(Role.DATALOADER))

    at = data.main_line(batches)
    alone = any("SingleProcess" in steps.view.timeline.host_name(batch) for batch in batches(steps)[:1])
    message = f"The step waits for its DataLoader for {step.host.dataloader_us / step.wall_us:.0%} of its time."
    loading_us = step.host_thread.dataloader_us
    rest_us = step.wall_us - step.host.dataloader_us
    workers = f", with num_workers={math.ceil(loading_us / rest_us)} or more" if alone and rest_us > 0 else ""
    yield Remedy(
        "dataloader",
        f"Load data in parallel with the step{workers}",
        "There are enough workers, and free cores for them. The top of the range is for one worker.",
        steps.attribution.host_thread["dataloader"],
        may_stay=True,
        file=at.file,
        line=at.line,
    )
    yield RULE.finding(
        message + (" It has no workers." if alone else ""),
        at,
        cost_us=step.host.dataloader_us,
        per_step=steps.per_step(len(batches(steps))),
    )
