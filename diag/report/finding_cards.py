"""One finding in words: its place, cost, fix and expected gain."""

from diag.report.blocks import FindingCard
from diag.report.wording import expected_step, kind_of_step, per_step, place
from diag.results import SAME_WITHIN, Finding, Run
from diag.rules.apply import role_of
from diag.rules.rule import Role
from diag.units import count, duration, listed

_MAX_CALLERS = 3
_NEGLIGIBLE_US = 0.05


def card_of(run: Run, finding: Finding) -> FindingCard:
    return FindingCard(
        finding,
        run.name,
        place=_place(run, finding),
        facts=_facts(run, finding),
        callers=listed([place(caller) for caller in finding.callers], _MAX_CALLERS),
        expected=_expected(run, finding),
    )


def _place(run: Run, finding: Finding) -> str:
    at_line = (call for call in run.calls if finding.file and (call.file, call.line) == (finding.file, finding.line))
    function = next((call.name for call in at_line if call.name.replace(".", "_").isidentifier()), "")
    is_named = function and not (finding.file or "").endswith(function)
    return f"{place(finding)}, in {function}" if is_named else place(finding)


def _facts(run: Run, finding: Finding) -> str:
    facts = ["predicted"] if finding.basis == "predicted" else []
    if finding.step_kind:
        facts.append(f"in {kind_of_step(finding.step_kind)}s")
    is_traced_only = run.step and run.step.approximate and not (finding.amortized_us or run.step_kind)
    if finding.cost_us is not None and finding.cost_us < _NEGLIGIBLE_US:
        facts.append("costs no time here")
    elif finding.cost_us is not None and run.step and is_traced_only:
        facts.append(f"costs {duration(finding.cost_us)} of a traced step of {duration(run.step.wall_us)}")
    elif finding.cost_us is not None:
        facts.append(f"costs {duration(finding.cost_us)}{' of host time' if run.simulated else ''} {per_step(run)}")
    elif finding.amortized_us:
        facts.append(f"adds {duration(finding.amortized_us)} to the mean step")
    if finding.per_step and not 0.5 < finding.per_step < 1.5:
        is_rare = finding.per_step <= 0.5
        facts.append(
            f"once in {count(round(1 / finding.per_step))} steps"
            if is_rare
            else f"{count(finding.per_step)} times {per_step(run)}"
        )
    return ", ".join(facts)


def _expected(run: Run, finding: Finding) -> str:
    prediction = finding.prediction
    if run.time_us() is None or run.simulated or role_of(finding) == Role.REMARK or finding.follows_from:
        return ""
    if prediction and prediction.is_worthwhile():
        how = " with CUDA graphs" if prediction.change.startswith("cuda-graphs") else ""
        return f"Expected{how}: {expected_step(run, prediction)}."
    if prediction and finding.impact_us() > 2 * SAME_WITHIN * (run.time_us() or 0):
        return "Expected: no gain for now, because something else would still limit the step."
    if prediction:
        return "Expected: a gain that is too small to measure."
    if finding.impact_us() >= _NEGLIGIBLE_US:
        return f"Expected: up to {duration(finding.impact_us())} less {per_step(run)}, if all of this cost goes."
    return "Expected: diag cannot predict this gain, so measure again after the fix."
