"""What was found in each run, its fix, and what the fixes are predicted to gain."""

from collections.abc import Iterator

from diag.report.blocks import (
    Block,
    FindingCard,
    Heading,
    Medium,
    Paragraph,
)
from diag.report.sections.details import BRIEF_RUNS, briefly_detailed
from diag.report.wording import place, some_of
from diag.results import Finding, Prediction, Results, Run
from diag.units import count, duration, plural

MAX_IN_MARKDOWN = 8
_NEAR_FLOOR = 0.9  # a fix that can go lower changes the kernels, and the floor says nothing of it
_MAX_CALLERS = 3
_NEGLIGIBLE_US = 0.05


def findings(results: Results) -> Iterator[Block]:
    detailed = briefly_detailed(results)
    for run in results.runs:
        if not run.findings and (run.status != "ok" or results.sweep):
            continue
        is_summed_up = len(results.runs) > BRIEF_RUNS and not any(run is other for other in detailed)
        if is_summed_up and run.findings:
            codes = ", ".join(dict.fromkeys(finding.code for finding in run.findings))
            yield Paragraph(f"{run.name}: {codes}", media=Medium.TERMINAL)
        for block in _of_run(results, run):
            if is_summed_up:
                block.media &= ~Medium.TERMINAL
            yield block


def _of_run(results: Results, run: Run) -> Iterator[Block]:
    if results.command != "check":
        yield Heading(_title(run), run.name)
    for position, finding in enumerate(run.findings):
        media = Medium.ALL if position < MAX_IN_MARKDOWN else Medium.SCREENS
        callers = some_of([place(caller) for caller in finding.callers], _MAX_CALLERS)
        yield FindingCard(finding, place(finding), _facts(finding, run), callers, media=media)
    if len(run.findings) > MAX_IN_MARKDOWN:
        yield Paragraph(f"And {len(run.findings) - MAX_IN_MARKDOWN} more, in report.html.", media=Medium.MARKDOWN)
    if run.accepted:
        codes = ", ".join(dict.fromkeys(finding.code for finding in run.accepted))
        yield Paragraph(f"{plural(len(run.accepted), 'accepted finding')}: {codes}.", "aside")
    if not results.sweep:
        yield from _outlook(run)


def _title(run: Run) -> str:
    if run.findings:
        return f"Findings for {run.name}"
    if run.bound == "unknown":
        return f"No findings for {run.name}, but the trace explains too little to call it clean"
    if run.cuda_graphs and run.cuda_graphs.hides_kernels:
        return f"The trace does not show enough of {run.name} to judge its kernels"
    if run.timing and not run.step:
        return f"No findings for {run.name}, but no step was traced"
    return f"No findings for {run.name}"


def _facts(finding: Finding, run: Run) -> str:
    facts = ["predicted"] if finding.basis == "predicted" else []
    if finding.step_kind:
        facts.append(f"in {finding.step_kind} steps")
    if finding.cost_us is not None and finding.cost_us < _NEGLIGIBLE_US:
        facts.append("costs no time here")
    elif (
        finding.cost_us is not None
        and run.step
        and run.step.approximate
        and not (finding.amortized_us or run.step_kind)
    ):
        facts.append(f"costs {duration(finding.cost_us)} of a traced step of {duration(run.step.wall_us)}")
    elif finding.cost_us is not None:
        facts.append(f"costs {duration(finding.cost_us)}{' of host time' if run.simulated else ''} per step")
    elif finding.amortized_us:
        facts.append(f"adds {duration(finding.amortized_us)} to the mean step")
    if finding.per_step:
        facts.append("once per step" if finding.per_step == 1 else f"{count(finding.per_step)} times per step")
    return ", ".join(facts)


def _outlook(run: Run) -> Iterator[Block]:
    useful = [prediction for prediction in run.predictions if prediction.is_worthwhile()]
    lines = [_prediction(run, prediction) for prediction in useful]
    helping = {prediction.change for prediction in useful}
    if useless := dict.fromkeys(
        change for p in run.predictions if (change := p.change.removesuffix("-model")) not in helping
    ):
        lines.append(f"No gain is expected from changes to: {', '.join(useless)}.")
    if run.predictions and run.floor_us and all(each.range_us[0] > _NEAR_FLOOR * run.floor_us for each in useful):
        lines.append(f"With its kernels as they are, the step cannot go below {duration(run.floor_us)}.")
    if run.prediction_note:
        lines.append(run.prediction_note)
    yield from (Paragraph(line, "outlook") for line in lines)
    for change, assumes in dict.fromkeys((p.change, p.assumes) for p in useful if p.assumes):
        yield Paragraph(f"Assumed for {change}: {assumes}", "aside", media=Medium.PAGE)


def _prediction(run: Run, prediction: Prediction) -> str:
    where = f" at {place(prediction)}" if prediction.file else ""
    now, then, low, high = map(duration, (run.time_us(), prediction.step_us, *prediction.range_us))
    return f"{prediction.advice}{where}: from {now} to about {then} ({low} to {high})."
