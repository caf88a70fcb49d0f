"""Runs whose steps come in kinds: each kind is diagnosed as a run of its own, and kept inside the whole."""

from msgspec.structs import replace

from diag.evidence import AROUND_THE_MODEL, Evidence, OwnGraphs
from diag.results import Finding, Run, StepKind
from diag.rules.apply import ordered, role_of
from diag.rules.rule import Role

_MINOR_SHARE = 0.1  # every server has some Python around its model


def of_kind(evidence: Evidence, name: str) -> Evidence:
    rounds = zip(evidence.timing.rounds_us, evidence.timing.round_kinds, strict=False)
    return replace(evidence, timing=replace(evidence.timing, rounds_us=[us for us, kind in rounds if kind == name]))


def without_signals(evidence: Evidence) -> Evidence:
    return replace(
        evidence,
        host_log=None,
        start_up=None,
        compiler=replace(evidence.compiler, signals=[]),
        graphs=replace(evidence.graphs, graph_calls=[], own=OwnGraphs()),
        workload=replace(evidence.workload, padded_batches=[], outputs=None, work_per_step={}),
    )


def add_kinds(run: Run, kinds: dict[str, Run], counts: dict[str, int], main: str | None) -> None:
    """The other kinds' findings join the run's, so that a gate sees them."""
    total_us = sum(counts[name] * (kind.time_us() or 0) for name, kind in kinds.items()) or 1
    run.step_kind = main
    run.step_kinds = [
        StepKind(
            name=name,
            count=counts[name],
            wall_us=kind.time_us() or 0,
            share=counts[name] * (kind.time_us() or 0) / total_us,
            timing=kind.timing,
            traced=kind.traced,
            step=kind.step,
            bound=kind.bound,
            findings=[finding for finding in kind.findings if role_of(finding) != Role.REMARK],
            magnitudes=kind.magnitudes,
            kernels=kind.kernels,
        )
        for name, kind in kinds.items()
    ]
    if run.timeline:
        for name, kind in kinds.items():
            for drawn in kind.timeline.kinds if kind.timeline else ():
                for step in drawn.steps:
                    step.description = f"{name}, {step.description}"
                    step.number = step.number if main else None  # inside one request, they are not the run's steps
                run.timeline.kinds += [drawn] if kind is not run else []
    own = [replace(f, step_kind=main) if f.cost_us is not None else f for f in run.findings]
    known = {(finding.code, finding.file, finding.line) for finding in own}
    # Inside generate() the lines are known only for the whole request, so there a code that it has says enough.
    more = [
        _of_other_kind(finding, kind, run, sum(counts.values()))
        for kind in run.step_kinds
        if kind.name != main and not (kind.name in AROUND_THE_MODEL and kind.share < _MINOR_SHARE)
        for finding in kind.findings
        if (finding.cost_us is not None or (finding.code, finding.file, finding.line) not in known)
        and (main is not None or not run.has(finding.code))
    ]
    run.findings = ordered([*own, *more])


def _of_other_kind(finding: Finding, kind: StepKind, run: Run, all_steps: int) -> Finding:
    """A cost in a long kind of step can pass the whole of the run's own. Then only its kind gives it as a cost."""
    if finding.cost_us and finding.cost_us > (run.time_us() or 0):
        finding = replace(finding, cost_us=None, amortized_us=finding.cost_us * kind.count / all_steps)
    return replace(finding, step_kind=kind.name)
