"""Positions for the page's charts, as percentages of their frames."""

import math
from dataclasses import dataclass, field

from diag.report import wording
from diag.report.blocks import Bar
from diag.results import Comparison, Run, Sweep
from diag.units import duration

MAX_DOTS = 200


def stacked(runs: list[Run]) -> list[tuple[Run, list[Bar]]]:
    """Each piece is as long as the table says, so the residual is not drawn."""
    drawn = [run for run in runs if run.step and run.step.wall_us]
    longest = max((run.step.wall_us for run in drawn if run.step), default=0) or 1
    rows = []
    for run in drawn:
        assert run.step
        bars, left = [], 0.0
        for part, us in run.step.parts().items():
            width = us / longest * 100
            if width:
                bars.append(
                    Bar(part, wording.part_label(part), left, width, _percent(us / run.step.wall_us), duration(us))
                )
            left += width
        rows.append((run, bars))
    return rows


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.005 else "<1%"


def waterfall(comparison: Comparison) -> list[Bar]:
    spans = [("total", comparison.baseline, 0.0, comparison.baseline_us, duration(comparison.baseline_us), "")]
    level = comparison.baseline_us
    for cause in wording.main_causes(comparison):
        kind = "more" if cause.delta_us > 0 else "less"
        label, text = wording.cause_words(cause.name, comparison.view), duration(cause.delta_us, signed=True)
        spans.append((kind, label, level, level + cause.delta_us, text, cause.detail))
        level += cause.delta_us
    spans.append(("total", comparison.candidate, 0.0, comparison.candidate_us, duration(comparison.candidate_us), ""))
    low, high = (pick(edge for span in spans for edge in span[2:4]) for pick in (min, max))
    scale = 100 / (high - low)
    return [
        Bar(kind, label, (min(a, b) - low) * scale, abs(b - a) * scale, text, detail)
        for kind, label, a, b, text, detail in spans
    ]


def distributions(runs: list[Run]) -> list[tuple[Run, list[float], float]]:
    samples = [(run, run.samples_us()[:MAX_DOTS]) for run in runs if len(run.samples_us()) > 1]
    scale = 98 / (max((max(*times, run.time_us() or 0) for run, times in samples), default=0) or 1)
    return [(run, [round(us * scale, 2) for us in times], (run.time_us() or 0) * scale) for run, times in samples]


@dataclass
class Line:
    name: str
    number: int
    points: list[tuple[float, float, str]]
    floor: float | None


@dataclass
class Plot:
    title: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    lines: list[Line] = field(default_factory=list)
    crossings: list[tuple[float, float]] = field(default_factory=list)


def sweep_plots(sweep: Sweep) -> list[Plot]:
    """Time against batch size, both on log scales, where a host floor shows as a flat line."""
    groups = dict.fromkeys((curve.seq_len, curve.dtype) for curve in sweep.curves)
    plots = (_plot(sweep, *group) for group in groups)
    return [plot for plot in plots if len(plot.x_ticks) > 1]


def _plot(sweep: Sweep, seq_len: int | None, dtype: str | None) -> Plot:
    backends = list(dict.fromkeys(cell.backend for cell in sweep.cells))
    curves = [curve for curve in sweep.curves if (curve.seq_len, curve.dtype) == (seq_len, dtype)]
    points = sorted(
        (c.batch_size, c.step_us, c.backend)
        for c in sweep.cells
        if (c.seq_len, c.dtype) == (seq_len, dtype) and c.batch_size and c.step_us
    )
    sizes = sorted({size for size, _, _ in points})
    times = [us for _, us, _ in points] + [curve.floor_us for curve in curves if curve.floor_us]
    low, high = min(times) / 1.3, max(times) * 1.3

    def x(size: int) -> float:
        return 4 + 92 * math.log(size / sizes[0]) / (math.log(sizes[-1] / sizes[0]) or 1)

    def y(us: float) -> float:
        return 100 - 100 * math.log(us / low) / math.log(high / low)

    mantissas = (1, 2, 5) if high / low > 6 else (1, 1.5, 2, 3, 5, 7)
    rounded = [m * 10.0**power for power in range(-1, 10) for m in mantissas]
    title = ", ".join(filter(None, (seq_len and f"sequence length {seq_len}", dtype)))  # type: ignore[arg-type]
    plot = Plot(
        title, [(x(size), str(size)) for size in sizes], [(y(us), duration(us)) for us in rounded if low < us < high]
    )
    for curve in curves:
        own = [
            (x(size), y(us), f"{name}, batch {size}: {duration(us)}")
            for size, us, name in points
            if name == curve.backend
        ]
        plot.lines.append(
            Line(curve.backend, backends.index(curve.backend), own, y(curve.floor_us) if curve.floor_us else None)
        )
    plot.crossings = [
        (x(c.between[0]), x(c.between[1])) for c in sweep.crossings if (c.seq_len, c.dtype) == (seq_len, dtype)
    ]
    return plot
