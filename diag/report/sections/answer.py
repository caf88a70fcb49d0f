"""The verdict, its causes, and what it does not cover."""

from collections.abc import Iterator

from diag.report.blocks import (
    Alert,
    Answer,
    Block,
    Cell,
    Medium,
    Paragraph,
    Table,
    time_cell,
)
from diag.report.wording import main_causes, name_cell, place, some_of
from diag.results import SAME_WITHIN, Comparison, Finding, Results, Run
from diag.rules.catalogue import CATALOGUE
from diag.rules.rule import Effect, Role
from diag.units import duration, plural

MAX_HEADLINES = 4
MEAN_DIFFERS = 1.15  # times the median
MAX_KERNEL_CHANGES = 5
MAX_BLIND_CODES = 3  # in a terminal; the page and the JSON list them all
_LIMITS = {
    "kernel": "limited by its kernels",
    "communication": "limited by communication",
    "memory": "limited by copies",
    "launch": "limited by launch latency",
    "host": "limited by host code",
    "unknown": "mostly time that the trace does not explain",
}


def answer(results: Results) -> Iterator[Block]:
    if results.command == "check":
        yield from _check(results)
    elif not results.comparisons:
        yield from _headlines(results)
    for comparison in results.comparisons:
        yield from _comparison(comparison, lists_changes=results.command == "compare")


def first_steps(results: Results) -> Iterator[Block]:
    """The page's opening: the best run, what undermines the verdict, and what to do first."""
    runs = [run for run in results.runs if run.time_us() and run.side != "baseline"]
    sound = [run for run in runs if not (run.has("output-mismatch") or run.simulated)]
    if results.command == "profile" and len(sound) > 1 and any(c.verdict != "same" for c in results.comparisons):
        runs = sorted(sound, key=lambda run: run.time_us() or 0)[:1] + runs
        yield Paragraph(f"Best here: {runs[0].name}, at {duration(runs[0].time_us())} per step.")
    doubts = ((run, f) for run in results.runs[:MAX_HEADLINES] for f in run.findings if _undermines(f))
    yield from (Alert(f"{run.name}: {finding.message}") for run, finding in doubts)
    if first := next((f for run in runs[:1] or results.runs for f in run.findings if not _undermines(f)), None):
        where = f" at {place(first)}" if first.file else ""
        yield Paragraph(f"Start with {first.code}{where}. {first.message} {first.fix}", "outlook")


def _undermines(finding: Finding) -> bool:
    rule = CATALOGUE.get(finding.code)
    return rule is not None and (rule.role == Role.REMARK or Effect.WRONG_TIMING in rule.explains)


def _check(results: Results) -> Iterator[Block]:
    (run,) = results.runs
    if run.findings:
        yield Answer(f"{results.target}: {plural(len(run.findings), 'finding')}")
    elif run.status == "ok":
        yield Answer(f"{results.target}: no findings, among those that could be checked")


def _headlines(results: Results) -> Iterator[Block]:
    stragglers = [f.message for run in results.runs for f in run.findings if f.code == "straggler-rank"]
    measured = [run for run in results.runs if run.time_us() is not None]
    if stragglers:
        yield from map(Answer, stragglers)
    elif len(measured) <= MAX_HEADLINES:
        for run in measured:
            yield from _headlines_of(run)
    elif any("straggler-rank" in spot.codes for run in measured for spot in run.blind_spots):
        fastest, slowest = (duration(pick(run.time_us() or 0 for run in measured)) for pick in (min, max))
        yield Answer(f"{len(measured)} traces, which take from {fastest} to {slowest}")
    else:
        yield Answer(f"{len(measured)} ranks, with no straggler among them")


def _headlines_of(run: Run) -> Iterator[Block]:
    if run.step_kind is None:
        yield Answer(_headline(run))
    for kind in run.step_kinds:
        yield Answer(_headline(run.of_kind(kind)), f"{plural(kind.count, 'step')}, {kind.share:.0%} of the time")


def _headline(run: Run) -> str:
    if run.traced and run.traced.is_start_up:
        return f"{run.name} takes {duration(run.traced.wall_us)} in all, mostly start-up, so it shows no typical step"
    is_whole = run.traced and not run.timing and not run.traced.is_steps
    amount = f"{duration(run.time_us())} of host time" if run.simulated else duration(run.time_us())
    text = f"{run.name} takes {amount} {'in all' if is_whole else 'per step'}"
    if run.timing and len(run.timing.rounds_us) > 1:
        text += " (95% interval {} to {})".format(*map(duration, run.timing.ci_us))
    if run.timing and (run.timing.mean_us or 0) > MEAN_DIFFERS * run.timing.median_us:
        text += f", and {duration(run.timing.mean_us)} on average"
    doubt = " (the split is approximate)" if run.step and run.step.approximate else ""
    return f"{text}, {_LIMITS[run.bound]}{doubt}" if run.bound else text


def verdict(comparison: Comparison) -> Answer:
    candidate, baseline = comparison.candidate, comparison.baseline
    figures = f"{duration(comparison.delta_us, signed=True)} per step"
    if comparison.ci_us:
        figures += ", 95% interval {} to {}".format(*(duration(us, signed=True) for us in comparison.ci_us))
    if comparison.unlike:
        return Answer(f"Cannot tell whether {candidate} differs from {baseline}")
    if comparison.verdict == "same" and not comparison.conclusive and not comparison.simulated:
        return Answer(f"Cannot tell whether {candidate} differs from {baseline}: the timing is too noisy", figures)
    if comparison.speedup is None:
        amount = {
            "faster": "less host time than",
            "slower": "more host time than",
            "same": "host time that cannot be told from that of",
        }
        return Answer(f"{candidate} takes {amount[comparison.verdict]} {baseline}", figures)
    if comparison.verdict == "same":
        includes_zero = comparison.ci_us and comparison.ci_us[0] <= 0 <= comparison.ci_us[1]
        within = "noise" if includes_zero else f"{SAME_WITHIN:.0%}"
        return Answer(f"{candidate} is the same as {baseline}, within {within}", figures)
    factor = comparison.speedup if comparison.verdict == "faster" else 1 / comparison.speedup
    return Answer(f"{candidate} is {factor:.2f}x {comparison.verdict} than {baseline}", figures)


def _comparison(comparison: Comparison, lists_changes: bool) -> Iterator[Block]:
    yield verdict(comparison)
    if comparison.unlike:
        yield Paragraph(comparison.unlike, indented=True)
    yield Table(
        ["change", "margin", "cause", "detail"],
        [
            [
                time_cell(c.delta_us, True),
                Cell(f"±{duration(c.margin_us)}" if c.margin_us else ""),
                Cell(c.name),
                Cell(c.detail),
            ]
            for c in main_causes(comparison)
        ],
        text_columns=("cause", "detail"),
        flowing_column="detail",
        shows_header=False,
        media=Medium.TEXT,  # the page draws them
    )
    if comparison.summary:
        yield Paragraph(comparison.summary, indented=True)
    if lists_changes:
        yield _kernel_changes(comparison)
        for label, found in (("New findings", comparison.new_findings), ("Findings gone", comparison.gone_findings)):
            if found:
                yield Paragraph(f"{label}: {', '.join(f'{f.code} {place(f)}'.strip() for f in found)}.", indented=True)
    yield from map(Alert, comparison.warnings)


def _kernel_changes(comparison: Comparison) -> Table:
    rows = [
        [time_cell(change.candidate_us - change.baseline_us, True), Cell(change.kind), name_cell(change.name)]
        for change in comparison.kernels
        if change.kind != "same" and abs(change.candidate_us - change.baseline_us) > 0.005 * comparison.baseline_us
    ]
    header = ["difference", "change", "kernel"]
    return Table(header, rows[:MAX_KERNEL_CHANGES], ("change", "kernel"), shows_header=False, media=Medium.TERMINAL)


def blind_spots(results: Results) -> Iterator[Block]:
    runs = [run for run in results.runs if (run.status == "ok" or run.counts) and run.side != "baseline"]
    for reason in dict.fromkeys(spot.reason for run in runs for spot in run.blind_spots):
        spots = {run.name: spot.codes for run in runs for spot in run.blind_spots if spot.reason == reason}
        codes = list(dict.fromkeys(code for own in spots.values() for code in own))
        whose = "" if len(spots) == len(runs) else f" in {some_of(list(spots), 3)}"
        for listed, media in ((some_of(codes, MAX_BLIND_CODES), Medium.TEXT), (", ".join(codes), Medium.PAGE)):
            yield Paragraph(f"Not checked{whose} for {listed}: {reason}.", "aside", media=media)
