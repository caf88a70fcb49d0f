"""Each run's own figures, and its tables by kernel, operator, module and line."""

from collections.abc import Iterator

from diag.report import plots
from diag.report.blocks import (
    Block,
    Cell,
    Facts,
    Figure,
    Heading,
    Medium,
    Table,
    count_cell,
    time_cell,
)
from diag.report.call_tree import flame_graph
from diag.report.sections import roofline
from diag.report.sections.facts import facts
from diag.report.wording import detailed_runs, name_cell, place
from diag.results import Results, Row, Run
from diag.units import size

BRIEF_RUNS, FULL_RUNS = 4, 8
TOP_ALONE, TOP_AMONG_OTHERS, TOP_GAPS, TOP_TRANSFERS = 5, 3, 3, 20
NOTABLE_GAP = 0.02  # of the step
_GRAPH_STATES = ("warm-up", "recording", "replay", "ungraphed")


def briefly_detailed(results: Results) -> list[Run]:
    runs = detailed_runs(results, len(results.runs))
    return runs if len(runs) <= BRIEF_RUNS else detailed_runs(results, 1)


def in_brief(results: Results) -> Iterator[Block]:
    for run in briefly_detailed(results):
        yield Heading(_name(run))
        yield from _details(run, is_alone=len(results.runs) == 1)


def in_full(results: Results) -> Iterator[Block]:
    for run in detailed_runs(results, FULL_RUNS):
        yield Heading(f"{_name(run)} in detail", run.name)
        yield from _details(run, is_alone=len(results.runs) == 1)


def _name(run: Run) -> str:
    return f"{run.name} {run.step_kind}" if run.step_kind else run.name


def _details(run: Run, is_alone: bool) -> Iterator[Block]:
    if_alone = Medium.SCREENS if is_alone else Medium.PAGE
    by_layer = run.layers and run.bound not in ("host", "launch")
    unless_shaped = Medium.PAGE if run.operator_shapes and run.bound == "kernel" else if_alone
    slowed = "" if run.timing else " (slowed by stacks)"
    yield Facts(facts(run))
    yield from _graph_calls(run)
    if drawn := plots.of_run(run):
        yield Figure("plots", drawn)
    if flame := flame_graph(run):
        yield Figure("flame", flame)
    yield _transfers(run)
    yield from roofline.tables(run, Medium.PAGE if run.bound in ("host", "launch") else if_alone)
    yield _rows(run, "kernels", run.kernels, TOP_ALONE if is_alone else TOP_AMONG_OTHERS, Medium.SCREENS, is_alone)
    yield _rows(run, "operators", run.operators, TOP_ALONE, unless_shaped if run.on_gpu else Medium.PAGE)
    yield _rows(run, f"modules{slowed}", run.modules, TOP_ALONE, Medium.PAGE if by_layer else if_alone)
    yield _rows(run, f"your lines{slowed}", run.lines, TOP_ALONE, if_alone)
    yield _ranges(run, if_alone)
    matter = any(gap.duration_us > NOTABLE_GAP * (run.time_us() or 0) for gap in run.gaps)
    gaps_in = Medium.ALL if matter else Medium.PAGE
    gaps = [
        [
            Cell(name_cell(g.doing).text, g.duration_us, g.doing, step=g.step),
            Cell(g.cause),
            count_cell(g.step),
            time_cell(g.duration_us),
        ]
        for g in run.gaps
    ]
    yield Table(
        ["the host was in", "cause", "step", "time"],
        gaps,
        title="longest idle gaps",
        terminal_rows=TOP_GAPS,
        media=gaps_in,
    )


def _rows(run: Run, title: str, rows: list[Row], top: int, media: Medium, is_open: bool = False) -> Table:
    cells = [
        [
            *(name_cell(row.name), count_cell(row.count), count_cell(row.launches if run.simulated else None)),
            *(time_cell(None if run.simulated else row.kernel_us), time_cell(row.host_us)),
        ]
        for row in rows
    ]
    header = ["name", "calls", "launches", "kernel time", "host self time"]
    return Table(header, cells, title=title, is_open=is_open, terminal_rows=top, media=media)


def _ranges(run: Run, media: Medium) -> Table:
    rows = [
        [
            *(name_cell(row.name), count_cell(row.count), time_cell(row.wall_us)),
            *(time_cell(None if run.simulated else us) for us in (row.kernel_us, row.launch_us + row.host_us)),
        ]
        for row in run.ranges
    ]
    header = ["name", "calls", "time", "kernel time", "idle"]
    return Table(header, rows, title="ranges (whole trace)", terminal_rows=TOP_ALONE, media=media)


def _transfers(run: Run) -> Table:
    rows = [
        [
            *(name_cell(place(transfer) or "no line of yours"), Cell(transfer.operator), Cell(transfer.kind)),
            *(count_cell(transfer.per_step), Cell(size(transfer.bytes or None), transfer.bytes)),
            Cell("yes" if transfer.blocks else "no"),
        ]
        for transfer in run.transfers
    ]
    # With kernel times, those that cost something have findings.
    media = Medium.SCREENS if run.simulated or run.time_us() is None else Medium.PAGE
    header = ["line", "operator", "kind", "calls", "size", "waits"]
    left = ("line", "operator", "kind")
    return Table(header, rows, left, "syncs and copies", run.simulated, TOP_TRANSFERS, media=media)


def _graph_calls(run: Run) -> Iterator[Block]:
    graphs = run.cuda_graphs
    if graphs and graphs.time_share is not None:
        yield Figure("meter", ("kernel time in CUDA graphs", graphs.time_share))
    rows = [
        [name_cell(region.region), *(count_cell(region.calls.get(state, 0)) for state in _GRAPH_STATES)]
        for region in (graphs.regions if graphs else [])
    ]
    title = "compiled regions' calls, outside the timed steps"
    yield Table(["region", *_GRAPH_STATES], rows, title=title, is_open=True, media=Medium.PAGE)
