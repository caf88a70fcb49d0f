"""The whole job: the stacks of a hang, the clock, later traces and start-up."""

from collections.abc import Iterator

from diag.report import plots
from diag.report.blocks import (
    Block,
    Cell,
    Code,
    Facts,
    Figure,
    Heading,
    Paragraph,
    Table,
    count_cell,
    time_cell,
)
from diag.report.job_wording import STAGE_WORDS, later_sentence, pause_words, requests_sentence, stages_in_words
from diag.report.wording import name_cell, place, short_path
from diag.results import CompiledFunction, ProcessStacks, Results, Run, WholeRun
from diag.results.job import COMPILE_STAGES
from diag.units import duration, listed, one_line

MAX_RUNS, MAX_STACKS, TOP_ROWS, TOP_FINDINGS = 8, 32, 5, 3
_MISS_WORDS = {
    "empty": "the cache was empty",
    "changed": "the cache has nothing for this code, these shapes and these settings",
    "guards": "the cached graph does not hold for these shapes",
    "bypassed": "it bypasses the cache",
    "disabled": "the cache is off",
}


def stacks(results: Results) -> Iterator[Block]:
    """Processes whose stacks are alike are shown once."""
    alike: dict[str, list[ProcessStacks]] = {}
    for process in (process for run in results.runs for process in run.stacks):
        alike.setdefault(_as_text(process), []).append(process)
    if alike:
        yield Heading("Stacks when the steps had stopped")
    for text, processes in list(alike.items())[:MAX_STACKS]:
        yield Paragraph(f"{listed([each.name for each in processes], 8)}:")
        yield Code(text)
    if len(alike) > MAX_STACKS:
        yield Paragraph("results.json has the other processes' stacks.", "aside")


def _as_text(process: ProcessStacks) -> str:
    state = [f"after step {process.step:,}" if process.step is not None else "", process.collective or ""]
    lines = [", ".join(filter(None, state)), f"no stacks: {process.unread}" if process.unread else ""]
    for thread in sorted(process.threads, key=lambda thread: not thread.runs_steps):
        lines.append(f"{thread.name}{', which runs the steps' * thread.runs_steps} (innermost call first)")
        lines += [
            f"  {'>' if f.is_users else ' '} {short_path(f.file)}:{f.line} in {f.function}" for f in thread.frames
        ]
    return "\n".join(map(one_line, filter(None, lines)))


def whole_runs(results: Results) -> Iterator[Block]:
    runs = [
        run
        for run in results.runs
        if run.whole_run and (len(run.whole_run.stretches) > 2 or run.requests or run.whole_run.later_traces)
    ]
    for run in sorted(runs, key=lambda run: not run.has("slowdown"))[:MAX_RUNS]:
        assert run.whole_run
        yield Heading(f"The whole run of {run.name}" if len(results.runs) > 1 else "The whole run")
        yield from _whole_run(run, run.whole_run)


def _whole_run(run: Run, whole: WholeRun) -> Iterator[Block]:
    clocked = f"{whole.steps:,}. Those that diag only clocked took {duration(whole.clocked_us)}"
    yield Facts([pair for pair in (("steps", clocked), ("requests", requests_sentence(run))) if pair[1]])
    if drawn := plots.of_whole_run(whole, run.on_gpu):
        yield Figure("plots", drawn)
    rows = [
        [
            Cell(pause_words(pause)),
            count_cell(pause.count),
            time_cell(pause.total_us / pause.count),
            Cell(f"{pause.share:.0%}", pause.share),
        ]
        for pause in whole.pauses
    ]
    yield Table(["pause", "times", "each", "share of the time"], rows)
    for trace in whole.later_traces:
        why = "The job had slowed down" if trace.reason == "slowdown" else "It was asked for"
        yield Paragraph(f"{later_sentence(trace)} {why}." + (f" The trace is {trace.trace}." if trace.trace else ""))
        rows = [
            [name_cell(place(line)), time_cell(line.early_us), time_cell(line.later_us), Cell(line.source or "")]
            for line in trace.lines[:TOP_ROWS]
        ]
        yield Table(["line", "early steps", "this trace", "source"], rows, ("line", "source"), flowing_column="source")
        known = {(finding.code, finding.file, finding.line) for finding in run.findings}
        for finding in [f for f in trace.findings if (f.code, f.file, f.line) not in known][:TOP_FINDINGS]:
            yield Paragraph(f"{finding.code} {place(finding)}: {finding.message} Fix: {finding.fix}", "item")


def start_up(results: Results) -> Iterator[Block]:
    runs = [run for run in results.runs if run.start_up and run.start_up.total_us][:MAX_RUNS]
    if runs:
        yield Heading("Start-up")
    pairs = []
    for run in runs:
        assert run.start_up
        pairs.append((run.name, stages_in_words(run.start_up.stages_us)))
        if run.start_up.compiling_us() and run.start_up.first_call_stages_us:
            pairs.append((f"{run.name}, first call", stages_in_words(run.start_up.first_call_stages_us)))
    yield from [Facts(pairs)] if pairs else []
    for run in runs:
        assert run.start_up
        yield from _compiled_functions(run, run.start_up.functions, results)


def _compiled_functions(run: Run, functions: list[CompiledFunction], results: Results) -> Iterator[Block]:
    rows = [
        [
            *(name_cell(_name(function)), count_cell(function.compiles), time_cell(function.total_us)),
            *(time_cell(function.stages_us.get(stage)) for stage in COMPILE_STAGES),
            Cell(
                f"{function.cache_hits} of {function.cache_hits + function.cache_misses}"
                if function.cache_hits + function.cache_misses
                else ""
            ),
        ]
        for function in functions
    ]
    header = ["function", "compiles", "time", *(STAGE_WORDS[stage] for stage in COMPILE_STAGES), "cache hits"]
    yield Table(header, rows, title=f"compiled functions of {run.name}", is_open=True, terminal_rows=TOP_ROWS)
    for function in functions[:TOP_ROWS]:
        reasons = [_MISS_WORDS[why] + (f" ({words})" if words else "") for why, words in function.cache_reasons.items()]
        yield Paragraph(f"{_name(function)} missed the cache: {listed(reasons)}." if reasons else "", "item")
    if functions and results.command == "run":
        yield Paragraph(
            "To see when compiling pays for itself, run the job without it too, and use `diag compare`.", "aside"
        )


def _name(function: CompiledFunction) -> str:
    return f"{function.name}() {place(function)}".strip()
