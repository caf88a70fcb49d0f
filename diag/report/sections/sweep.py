"""A sweep's cells, and what they say together."""

from collections.abc import Iterator

from diag.report import charts
from diag.report.blocks import (
    NO_VALUE,
    Answer,
    Block,
    Cell,
    Figure,
    Heading,
    Medium,
    Paragraph,
    Table,
)
from diag.report.wording import cause_words, short_path
from diag.results import Cell as SweepCell
from diag.results import Results, Sweep
from diag.units import count, duration, listed, plural, size

_SPEEDUP_KEY = "Speed-up is the baseline's time divided by the backend's, and ~ marks one that is within noise."
_HOST_KEY = "Host is the share of the step that goes to host code and launch latency."
_FEW_CURVES = 3  # the remarks on more would bury the table
_FAR_BEYOND = 16  # times the largest batch that ran
_PLOT_KEY = (
    "A dashed line is the least time that the host needs for a step. In a shaded range, one backend overtakes another. "
    "Both scales are logarithmic, and lower is faster."
)


def sweep_answer(results: Results) -> Answer:
    assert results.sweep
    cells = results.sweep.cells
    measured = [cell for cell in cells if cell.step_us and not cell.simulated]
    if not measured:
        ran = sum(cell.status == "ok" for cell in cells)
        lead = "On a simulated GPU, which gives no step times, " * any(cell.simulated for cell in cells)
        return Answer(f"{lead}{short_path(results.target)} ran in {ran} of {plural(len(cells), 'configuration')}.")
    unit = _unit(cells)
    sound = [cell for cell in measured if cell.problem != "output-mismatch"] or measured
    best = max(sound, key=lambda cell: cell.metrics.get(f"{unit}_per_s") or 1e6 / (cell.step_us or 1))
    rate = f", or {count(best.metrics[f'{unit}_per_s'])} {unit} per second" if f"{unit}_per_s" in best.metrics else ""
    limit = f", limited by {cause_words(str(best.bound))}" if best.bound not in (None, "unknown") else ""
    name = _group(best.backend, best.seq_len, best.dtype, best.batch_size)
    return Answer(f"{name} has the highest throughput: {duration(best.step_us)} per step{rate}{limit}.")


def _unit(cells: list[SweepCell]) -> str:
    units = (unit for unit in ("tokens", "iterations") if any(f"{unit}_per_s" in cell.metrics for cell in cells))
    return next(units, "samples")


def _group(name: str, seq_len: int | None, dtype: str | None, batch_size: int | None = None) -> str:
    settings = [f"{words} {value}" for words, value in (("batch", batch_size), ("length", seq_len)) if value]
    return name + (f" at {listed(settings)}" if settings else "") + (f" in {dtype}" if dtype else "")


def sweep(results: Results) -> Iterator[Block]:
    assert results.sweep
    cells = results.sweep.cells
    shared = {name: values.pop() for name, values in _settings(cells).items() if len(values) == 1}
    if said := ", ".join(f"{name} {value}" for name, value in shared.items() if value):
        yield Paragraph(f"Every row has {said}.", "aside")
    has_one_backend = len({cell.backend for cell in cells}) < 2
    yield _table(cells, {*shared, *(["speed-up"] if has_one_backend else [])})
    if any(cell.step_us and not cell.simulated for cell in cells):
        keys = [_HOST_KEY] if has_one_backend else [_SPEEDUP_KEY, _HOST_KEY]
        if any(cell.dtype_speedup for cell in cells):
            keys.append(f'"vs dtype" is the speed-up over {cells[0].dtype}.')
        yield Paragraph(" ".join(keys), "aside")
    if len(results.sweep.curves) <= _FEW_CURVES:
        yield from (Paragraph(remark, "item") for remark in _remarks(results.sweep))
    for plot in charts.sweep_plots(results.sweep):
        yield Heading(f"Step time against batch size{f': {plot.title}' if plot.title else ''}", media=Medium.PAGE)
        yield Paragraph(_PLOT_KEY, "aside", media=Medium.PAGE)
        yield Figure("sweep_plot", plot)


def remarks_on_many_curves(results: Results) -> Iterator[Block]:
    if results.sweep and len(results.sweep.curves) > _FEW_CURVES:
        yield Heading("Limits and memory")
        yield from (Paragraph(remark, "item") for remark in _remarks(results.sweep))


def _settings(cells: list[SweepCell]) -> dict[str, set[object]]:
    return {"seq": {cell.seq_len for cell in cells}, "dtype": {cell.dtype for cell in cells}}


def _table(cells: list[SweepCell], left_out: set[str]) -> Table:
    rows = [_row(cell, _unit(cells)) for cell in cells]
    header = [column for column in (rows[0] if rows else ()) if column not in left_out]
    texts = [[Cell(row[column]) for column in header] for row in rows]
    for row, cell in zip(texts, cells, strict=True):
        row[header.index("backend")].link = cell.folder
    return Table(header, texts, ("dtype", "backend", "problem"), flowing_column="problem")


def _row(cell: SweepCell, unit: str) -> dict[str, str]:
    parts, counts = cell.parts, cell.counts if cell.simulated else None
    has_split = parts and parts.wall_us and not cell.simulated
    rate = cell.metrics.get(f"{unit}_per_s")
    return {
        "batch": str(cell.batch_size or ""),
        "seq": str(cell.seq_len or ""),
        "dtype": cell.dtype or "",
        "backend": cell.backend,
        "step": duration(None if cell.simulated else cell.step_us),
        "host time": duration(cell.step_us if cell.simulated else None),
        "launches": count(counts.launches) if counts else NO_VALUE,
        "syncs": count(counts.syncs) if counts else NO_VALUE,
        f"{unit}/s": count(rate) if rate else NO_VALUE,
        "memory": size(cell.peak_memory_bytes),
        "speed-up": f"{'~' if cell.verdict == 'same' else ''}{cell.speedup:.2f}x" if cell.speedup else NO_VALUE,
        "vs dtype": f"{cell.dtype_speedup:.2f}x" if cell.dtype_speedup else NO_VALUE,
        "host": f"{(parts.host_us + parts.launch_us) / parts.wall_us:.0%}" if parts and has_split else NO_VALUE,
        "node": cell.host or "",
        "problem": "does not fit" if cell.fits is False else cell.status if cell.status != "ok" else cell.problem or "",
    }


def _what_fits(largest: int | None, measured: int) -> str:
    if not largest:
        return ""
    if largest <= _FAR_BEYOND * measured:
        return f" A batch of about {largest:,} is the largest that fits."
    rounded = round(largest, 1 - len(str(largest)))
    return f" A batch of roughly {rounded:,} would fit, which is a guess from batches up to {measured:,}."


def _remarks(sweep: Sweep) -> list[str]:
    lines = []
    for curve in sweep.curves:
        turn = f"from batch {curve.kernel_bound_from}" if curve.kernel_bound_from else "at none of these batch sizes"
        floor = (
            f" The host alone needs about {duration(curve.floor_us)} ({curve.floor_from})." if curve.floor_us else ""
        )
        lines.append(f"{_group(curve.backend, curve.seq_len, curve.dtype)} is limited by its kernels {turn}.{floor}")
    lines += [
        f"{_group(c.faster_after, c.seq_len, c.dtype)} overtakes {c.faster_before} "
        f"between batch {c.between[0]} and {c.between[1]}."
        for c in sweep.crossings
    ]
    measured = max((cell.batch_size or 0 for cell in sweep.cells), default=0)
    for growth in sweep.memory:
        lines.append(
            f"{_group(growth.backend, growth.seq_len, growth.dtype)} needs {size(growth.fixed_bytes)} of memory plus "
            f"{size(growth.bytes_per_sample)} per sample.{_what_fits(growth.largest_batch, measured)}"
        )
    if len({curve.backend for curve in sweep.curves}) > 1 and not sweep.crossings:
        lines.append("No backend overtakes another in this range.")
    return lines
