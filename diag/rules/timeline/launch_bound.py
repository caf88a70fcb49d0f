from diag.analysis.steps.typical import Steps
from diag.analysis.timeline.intervals import Intervals
from diag.rules import needs
from diag.rules.rule import Magnitude, Role, Rule, Verdicts
from diag.rules.run_data import RunData
from diag.rules.timeline.idle import GRAPH_TRIAL, idle_finding, idle_us, is_mostly_idle
from diag.units import count, duration

RULE = Rule(
    code="launch-bound",
    topic="launching many short kernels",
    meaning="The kernels are so short that the GPU mostly waits for the next launch to arrive.",
    evidence="Launch and host time that a faster host would remove exceed half the step, and launch "
    "time is the larger.",
    fix='Use CUDA graphs (torch.compile(mode="reduce-overhead")), fuse kernels, or raise the batch size.',
    role=Role.SYMPTOM,
    needs=(needs.kernel_times, needs.gpu, needs.launch_calls, needs.every_kernel),
    trials=(GRAPH_TRIAL,),
)


def find(data: RunData) -> Verdicts:
    step, (launch_us, host_us) = data.step, idle_us(data)
    yield Magnitude(launch_us + host_us)
    if is_mostly_idle(data) and launch_us >= host_us:
        message = (
            f"The GPU waits for launches and the host for {(launch_us + host_us) / step.wall_us:.0%} of the step. "
            f"The step makes {count(step.launches)} launches, whose kernels average "
            f"{duration(step.kernel_us / max(step.kernels, 1))}."
        )
        yield idle_finding(RULE, data, message)


def spans(steps: Steps) -> Intervals:
    return steps.attribution.avoidable_idle()
