from diag.analysis.steps.typical import Steps
from diag.analysis.timeline.intervals import Intervals
from diag.rules import needs
from diag.rules.rule import Magnitude, Role, Rule, Verdicts
from diag.rules.run_data import RunData
from diag.rules.timeline.idle import GRAPH_TRIAL, HOST_CLASSES, idle_finding, idle_us, is_mostly_idle
from diag.units import duration

RULE = Rule(
    code="host-bound",
    topic="host code between kernels",
    meaning="Most of the step goes to host code between kernels, so faster kernels would not shorten it.",
    evidence="Launch and host time that a faster host would remove exceed half the step, and host time is the larger.",
    fix="Do less per step in Python: compile the model, use CUDA graphs on a GPU, or raise the batch size.",
    role=Role.SYMPTOM,
    needs=(needs.kernel_times, needs.launch_calls, needs.every_kernel),
    trials=(GRAPH_TRIAL,),
)


def find(data: RunData) -> Verdicts:
    steps, step, (launch_us, host_us) = data.steps, data.step, idle_us(data)
    yield Magnitude(launch_us + host_us)
    if not is_mostly_idle(data) or launch_us >= host_us:
        return
    classes = step.host.classes()
    largest = max(HOST_CLASSES, key=classes.__getitem__)
    lead = "The GPU waits for the host for" if steps.view.is_asynchronous else "Code outside kernels takes"
    message = (
        f"{lead} {(launch_us + host_us) / step.wall_us:.0%} of the step, "
        f"and the largest part of that is {HOST_CLASSES[largest]} ({duration(classes[largest])})."
    )
    if not steps.windows.is_steps:
        message += " This covers the whole trace, so it may include start-up."
    yield idle_finding(RULE, data, message)


def spans(steps: Steps) -> Intervals:
    return steps.attribution.avoidable_idle()
