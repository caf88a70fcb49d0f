"""Splits the difference between two runs into causes that sum to it."""

import math

from diag.analysis import stats
from diag.analysis.steps import host_limits
from diag.results import SAME_WITHIN, Cause, Change, Comparison, CountChange, Finding, Row, Run, Step
from diag.units import count, duration

KERNEL_CHANGE = 0.1  # single kernels vary by a few percent between runs
MAX_CHANGES = 100
_MUST_MATCH = ("device", "torch", "cuda", "inputs", "dtype", "threads", "task", "tf32", "transformers", "python")
_OPTIONS_THAT_MATTER = (
    "dtype",
    "sync",
    "seed",
    "batch_size",
    "seq_len",
    "task",
    "tf32",
    "mark_step",
    "padded",
    "new_tokens",
    "static_cache",
    "pipeline",
    "inference_steps",
    "image_size",
    "step",
)


def compare_runs(baseline: Run, candidate: Run, paired: bool = False, same_command: bool = True) -> Comparison | None:
    warnings = []
    before, after = baseline.time_us(), candidate.time_us()
    if not before or not after or baseline.simulated != candidate.simulated:
        return None
    delta = after - before
    interval = stats.difference_interval(baseline.samples_us(), candidate.samples_us(), delta, paired)
    if interval is None:
        warnings.append("One side has a single window, so there is no interval: this is a point estimate.")
    if bool(baseline.timing) != bool(candidate.timing):
        warnings.append("One side was timed without a profiler and the other only traced, which adds host time.")
    if not same_command:
        warnings += differences(baseline, candidate)
    drifted = paired and not stats.rounds_differ(baseline.samples_us(), candidate.samples_us())
    comparison = Comparison(
        baseline=baseline.name,
        candidate=candidate.name,
        speedup=None if candidate.simulated else before / after,
        conclusive=not candidate.simulated,
        simulated=candidate.simulated,
        verdict="same" if drifted else stats.verdict(before, delta, interval),
        delta_us=delta,
        baseline_us=before,
        candidate_us=after,
        ci_us=interval,
        causes=[Cause(name="residual", delta_us=delta, detail="one side has no trace")],
        new_findings=_only_in(candidate, baseline),
        gone_findings=_only_in(baseline, candidate),
        warnings=warnings,
    )
    if not candidate.simulated:
        comparison.kernels = _changes(baseline.kernels, candidate.kernels)
        comparison.operators = _changes(baseline.operators, candidate.operators)
        if baseline.modules and candidate.modules:
            comparison.modules = _changes(baseline.modules, candidate.modules)
    if baseline.step and candidate.step:
        on_host = candidate.simulated or all(
            run.on_gpu and run.step and host_limits(run.step) for run in (baseline, candidate)
        )
        comparison.view = "host" if on_host else "device"
        comparison.causes = _causes(baseline.step, candidate.step, delta, on_host, candidate.guards, baseline.guards)
        if not candidate.simulated:
            comparison.summary = _summary(baseline.step, candidate.step, comparison, candidate.on_gpu)
    return comparison


def _shares(step: Step, on_host: bool) -> dict[str, float]:
    if on_host:
        classes = step.host_thread.classes()
        classes["launch"] = classes.pop("launch_calls")
        return classes
    parts = step.parts()
    del parts["host"]
    return parts | step.host.classes()


def _causes(
    a: Step, b: Step, delta: float, on_host: bool, new_guards: str | None, old_guards: str | None
) -> list[Cause]:
    before, after = _shares(a, on_host), _shares(b, on_host)
    launches = b.launches - a.launches
    details = {
        "launch": f"{count(abs(launches))} {'more' if launches > 0 else 'fewer'} launch calls"
        if round(launches)
        else "",
        "kernel": f"{count(a.kernels)} kernels per step became {count(b.kernels)}" if a.kernels != b.kernels else "",
        "guards": (new_guards if after["guards"] > before["guards"] else old_guards) or "",
        "waiting": "the host waits for the device",
        "unknown": "time that the trace does not explain",
        "unclassified": "host time in a trace without operators",
    }
    causes = [
        Cause(name=name, delta_us=after[name] - before[name], detail=details.get(name, ""))
        for name in before
        if after[name] != before[name]
    ]
    left = delta - sum(cause.delta_us for cause in causes)
    if not math.isclose(left, 0, abs_tol=1e-6):
        causes.append(Cause(name="residual", delta_us=left, detail="what the traces do not account for"))
    return sorted(causes, key=lambda cause: -cause.delta_us * math.copysign(1, delta))


def _summary(a: Step, b: Step, comparison: Comparison, on_gpu: bool) -> str:
    sentences = []
    kernels = b.kernel_us - a.kernel_us
    idle = b.launch_us + b.host_us - a.launch_us - a.host_us
    if comparison.verdict != "same" and a.kernel_us and abs(kernels) < SAME_WITHIN * a.kernel_us:
        sentences.append(f"Kernel time is unchanged ({duration(a.kernel_us)} against {duration(b.kernel_us)}).")
        if idle / comparison.delta_us > 0.7:
            which = "launch and host" if on_gpu else "host"
            sentences.append(f"The {'gain' if idle < 0 else 'loss'} is {which} time.")
    elif comparison.verdict != "same" and comparison.view == "host":
        effect = "shorter kernels save" if kernels < 0 else "longer kernels cost"
        sentences.append(f"The host limits both, so {comparison.candidate}'s {effect} nothing.")
    if comparison.verdict != "same" and (a.approximate or b.approximate):
        sentences.append("The split is approximate: a trace and its timing differ by over 10%.")
    return " ".join(sentences)


def _changes(before: list[Row], after: list[Row]) -> list[Change]:
    old, new = ({row.name: row for row in rows} for rows in (before, after))
    changes = []
    for name in old | new:
        a, b = (side.get(name, Row(name=name, count=0, kernel_us=0)) for side in (old, new))
        change = Change(
            name=name,
            kind="same",
            baseline_us=a.kernel_us,
            candidate_us=b.kernel_us,
            baseline_count=a.count,
            candidate_count=b.count,
        )
        if name not in old or name not in new:
            change.kind = "added" if name in new else "removed"
        elif abs(b.kernel_us - a.kernel_us) > KERNEL_CHANGE * a.kernel_us:
            change.kind = "slower" if b.kernel_us > a.kernel_us else "faster"
        changes.append(change)
    return sorted(changes, key=lambda c: (-abs(c.candidate_us - c.baseline_us), c.name))[:MAX_CHANGES]


def _only_in(run: Run, other: Run) -> list[Finding]:
    """A finding is the same one after an edit has moved its line."""
    known = {(finding.code, finding.source) for finding in other.findings}
    return [finding for finding in run.findings if (finding.code, finding.source) not in known]


def differences(baseline: Run, candidate: Run) -> list[str]:
    """What else changed between two commands, of all that both of them recorded."""
    a, b = _circumstances(baseline), _circumstances(candidate)
    return [f"The runs differ in {key}: {a[key]} against {b[key]}." for key in a if b.get(key, a[key]) != a[key]]


def _circumstances(run: Run) -> dict[str, object]:
    keys = (*_MUST_MATCH, "cuda_runtime_version", "cuda_driver_version")
    found: dict[str, object] = {"sync": run.timing.sync} if run.timing else {}
    for key in run.options.keys() & _OPTIONS_THAT_MATTER:
        found[key] = "the default" if run.options[key] is None else run.options[key]
    found |= {key: run.environment[key] for key in keys if key in run.environment}
    if run.device:
        found["device"] = run.device
    return dict(sorted(found.items()))


def count_changes(baseline: Run, candidate: Run) -> list[CountChange]:
    """A figure is left out where the two sides do not mean the same by it."""
    same_kind = (baseline.simulated, baseline.on_gpu) == (candidate.simulated, candidate.on_gpu)

    def figure(run: Run, measure: str) -> float | None:
        if not same_kind:
            return None
        if measure == "memory":
            return run.peak_memory_bytes
        return getattr(run.counts, measure) if run.counts else None

    return [
        CountChange(
            baseline=baseline.name,
            candidate=candidate.name,
            measure=measure,
            before=figure(baseline, measure),
            after=figure(candidate, measure),
        )
        for measure in ("launches", "syncs", "memory")
    ]


def matching_step_count(run: Run, other: Run) -> int | None:
    """Where a repeat may be a layer: into how many steps `run` divides so that its kernel time fits the other's best.

    None where its steps are certain, or fit as they are.
    """
    if not (run.traced and run.traced.repeats and run.step and other.step and other.traced):
        return None
    repeats, total_us = run.traced.repeats, run.step.kernel_us * run.traced.steps
    target_us = other.step.kernel_us
    if not (total_us and target_us):
        return None
    counts = [steps for steps in range(1, repeats + 1) if repeats % steps == 0]
    best = min(counts, key=lambda steps: abs(math.log(total_us / steps / target_us)))
    return None if best == run.traced.steps else best
