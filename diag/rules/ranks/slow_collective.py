from diag.analysis.breakdown.collectives import collective_calls
from diag.analysis.steps.typical import Steps
from diag.analysis.timeline.intervals import Intervals
from diag.results import Run
from diag.rules import needs
from diag.rules.rule import Blind, Magnitude, Rule, Verdicts
from diag.rules.run_data import RunData
from diag.trace import names
from diag.units import duration, size

RULE = Rule(
    code="slow-collective",
    topic="slow collectives",
    meaning="Large collectives move data more slowly than PCIe or a 100 Gbit network would.",
    evidence="Of the collectives of 4 MB or more, even the fastest has under 8 GB/s of bus bandwidth, and they run "
    "alone for over 5% of the step. A rank that is late for every one looks the same.",
    fix="Run with NCCL_DEBUG=INFO and check the transport: sockets in place of InfiniBand, or peer-to-peer turned "
    "off. Compare with nccl-tests. Give diag every rank's trace to rule out a late rank.",
    needs=(needs.kernel_times,),
)
LARGE_BYTES = 4_000_000  # smaller ones are limited by latency
SLOW_BYTES_PER_S = 8e9  # under both PCIe 3 and a 100 Gbit network
EXPOSED_SHARE = 0.05  # a slow collective that is hidden costs nothing


def find(data: RunData) -> Verdicts:
    if not data.run.collectives:
        return
    needs.gpu(data)
    steps = data.steps
    calls = [call for call in collective_calls(steps) if call.bus_bytes and call.us]
    if not calls:
        raise Blind("the trace does not record the collectives' sizes")
    large = [call for call in calls if (call.n_bytes or 0) >= LARGE_BYTES]
    best = max(((call.bus_bytes or 0) / call.us * 1e6 for call in large), default=SLOW_BYTES_PER_S)
    spent_us = min(steps.per_step(sum(call.us for call in large if call.is_typical)), data.step.communication_us)
    yield Magnitude(1 / best)
    if best < SLOW_BYTES_PER_S and spent_us > EXPOSED_SHARE * steps.wall_us:
        yield RULE.finding(
            f"Large collectives take {duration(spent_us)} per step, and the fastest reaches {size(best)}/s. "
            "The link is slow, or another rank is late for every collective.",
            data.kernels_named(names.COLLECTIVE_KERNEL)[1],
            cost_us=spent_us * (1 - best / SLOW_BYTES_PER_S),
        )


def is_only_waiting(run: Run) -> bool:
    """Whether the other ranks' traces show that the transfers themselves are fast."""
    known = [row for row in run.collectives if row.waiting_us is not None and (row.bytes or 0) >= LARGE_BYTES]
    return any((row.bus_bytes_per_s or 0) >= SLOW_BYTES_PER_S for row in known)


def spans(steps: Steps) -> Intervals:
    return steps.attribution.parts["communication"]
