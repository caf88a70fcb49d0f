"""What only several runs together can show: comparisons, and a straggling rank."""

from collections.abc import Sequence

from diag import __version__, store
from diag.analysis.compare import compare_runs
from diag.invocation import command_line
from diag.results import Results, Run
from diag.rules.apply import add_blind_spot, ordered
from diag.rules.kernels import slower_kernel
from diag.rules.rule import Blind
from diag.rules.run_data import NO_KERNEL_TIMES
from diag.rules.timeline import straggler_rank
from diag.rules.timeline.straggler_rank import RankWait
from diag.rules.trust import output_mismatch

_NEEDS_OTHERS = "they need other ranks, or a baseline, to set this run against"
_CONTROL_DIFFERS = (
    "Both ran the same backend, so two processes can differ this much by chance, as from memory layout. "
    "Repeat the run before you trust a difference of this size."
)


def new_results(command: str, target: str, runs: list[Run]) -> Results:
    return Results(
        diag_version=__version__,
        command=command,
        command_line=command_line(),
        target=target,
        created=store.now(),
        runs=runs,
    )


def add_comparison(
    results: Results,
    baseline: Run,
    candidate: Run,
    paired: bool = False,
    same_command: bool = True,
    warnings: Sequence[str] = (),
) -> None:
    comparison = compare_runs(baseline, candidate, paired, same_command)
    if comparison is None:
        return
    same_work = baseline.backend is not None and (baseline.backend, baseline.fixes) == (
        candidate.backend,
        candidate.fixes,
    )
    is_control = same_command and same_work
    if is_control and comparison.verdict != "same":
        comparison.warnings.append(_CONTROL_DIFFERS)
    slower = [] if is_control else list(slower_kernel.slower_kernels(comparison))
    candidate.findings = ordered([*candidate.findings, *slower])
    comparison.new_findings = ordered([*comparison.new_findings, *slower])
    comparison.warnings += warnings
    results.comparisons.append(comparison)
    for run in (baseline, candidate):
        _forget_blind_spot(run, slower_kernel.RULE.code)
    if comparison.simulated:
        add_blind_spot(candidate.blind_spots, slower_kernel.RULE.code, NO_KERNEL_TIMES)
    elif not (baseline.kernels and candidate.kernels):
        add_blind_spot(candidate.blind_spots, slower_kernel.RULE.code, "one side's kernels are not in its trace")


def add_straggler(ranks: list[RankWait]) -> None:
    if len(ranks) < 2:
        return
    code = straggler_rank.RULE.code
    for rank in ranks:
        _forget_blind_spot(rank.run, code)
    try:
        if found := straggler_rank.straggler(ranks):
            run, finding = found
            run.findings = ordered([*run.findings, finding])
    except Blind as reason:
        for rank in ranks:
            add_blind_spot(rank.run.blind_spots, code, str(reason))


def mark_as_alone(run: Run) -> None:
    """Every run starts out so, until it has been set beside others."""
    for rule in (slower_kernel.RULE, straggler_rank.RULE):
        add_blind_spot(run.blind_spots, rule.code, _NEEDS_OTHERS)


def mark_unchecked_outputs(runs: list[Run]) -> None:
    """A baseline's outputs are right by definition, which says nothing where no others were set against them."""
    checked = [run for run in runs if run.outputs]
    if len(checked) == 1:
        add_blind_spot(checked[0].blind_spots, output_mismatch.RULE.code, _NEEDS_OTHERS)


def _forget_blind_spot(run: Run, code: str) -> None:
    for spot in run.blind_spots:
        spot.codes = [other for other in spot.codes if other != code]
    run.blind_spots = [spot for spot in run.blind_spots if spot.codes]
