"""What a step computes, stores and sends: the roofline, layers, operators by shape, memory and collectives."""

import re
from collections import defaultdict
from collections.abc import Iterator

from diag.report.blocks import NO_VALUE, Block, Cell, Medium, Paragraph, Table, count_cell, time_cell
from diag.report.call_tree import folded_name, largest_parts
from diag.report.wording import detailed_runs, name_cell, short_path
from diag.results import Layer, OperatorShape, Results, Run
from diag.units import count, duration, flops, size

NEAR_ROOFLINE = 0.7  # of the step, as the least time in which its work could be done
TOP_ROWS, MAX_SUMMARIES = 5, 4
_WELL_COVERED = 0.5
_CHILD_SHARE = 0.9  # of a layer's time: with more in one child, the child says it better


def summaries(results: Results) -> Iterator[Block]:
    runs = detailed_runs(results, 1 if all(run.rank is not None for run in results.runs) else MAX_SUMMARIES)
    for run in runs:
        sentences = _bound_beside_host(run) if run.simulated else _distance(run) if run.bound == "kernel" else []
        if parts := largest_parts(run):
            listed = ", ".join(f"{name} ({share:.0%})" for name, share in parts)
            sentences.insert(0, f"The largest parts of the {'host' if run.simulated else 'step'}'s time: {listed}.")
        if sentences:
            yield Paragraph((f"{run.name}: " if len(results.runs) > 1 else "") + " ".join(sentences), indented=True)


def _distance(run: Run) -> list[str]:
    roofline, step_us, sentences = run.roofline, run.time_us() or 0, list[str]()
    if not roofline:
        return sentences
    is_partial = bool(roofline.peaks) and roofline.covered_share is not None and roofline.covered_share < _WELL_COVERED
    if roofline.flops_utilization:
        amount = f"{'at least ' if is_partial else ''}{flops(roofline.flops)}"
        sentences.append(f"A step computes {amount}, at {roofline.flops_utilization:.0%} of the peak.")
    if roofline.lower_bound_us and roofline.lower_bound_us > NEAR_ROOFLINE * step_us:
        sentences.append("It runs near its roofline, so there is little left to gain without doing less work.")
    elif is_partial:
        sentences.append(f"The roofline covers only {roofline.covered_share:.0%} of the kernels' time.")
    elif run.operator_shapes and (worst := run.operator_shapes[0]).lost_us:
        sentences.append(
            f"{worst.name} {_shapes(worst)} loses the most against its roofline: {duration(worst.lost_us)}."
        )
    return sentences


def _bound_beside_host(run: Run) -> list[str]:
    roofline = run.roofline
    if not (roofline and roofline.lower_bound_us and run.time_us()):
        return []
    bound = (
        f"By its published peaks, this GPU needs at least {duration(roofline.lower_bound_us)} for the operators that "
        f"diag has formulas for, beside {duration(run.time_us())} of host time here."
    )
    multiple, batch = roofline.kernel_bound_at, run.options.get("batch_size")
    if multiple is None:
        return [bound]
    if multiple == 1:
        return [bound, "So the kernels, and not the host, are the limit."]
    where = (
        f"a batch of {count(round(multiple * batch))}"
        if isinstance(batch, int)
        else f"{count(multiple)} times this batch"
    )
    return [bound, f"The host stops being the limit at {where}, or sooner."]


def facts(run: Run) -> dict[str, str]:
    found, memory, roofline = {}, run.memory, run.roofline
    if roofline and roofline.covered_share is not None:
        peaks = f"peaks {roofline.peaks_from}" if roofline.peaks else "no peaks for this device, so pass --peaks"
        work = f"{flops(roofline.flops)} per step; " if roofline.flops else ""
        found["roofline"] = f"{work}covers {roofline.covered_share:.0%} of kernel time; {peaks}"
    if memory:
        parts = {
            name: getattr(memory, f"{name}_bytes") for name in ("parameters", "gradients", "optimizer", "activations")
        }
        found["memory"] = ", ".join(f"{name} {size(amount)}" for name, amount in parts.items() if amount)
        holders = (*memory.layers[:2], *memory.lines[:1])
        found["held at the peak"] = ", ".join(f"{short_path(holder.name)} {size(holder.bytes)}" for holder in holders)
    if run.collectives and all(row.waiting_us is None for row in run.collectives):
        found["collectives"] = "only other ranks' matching traces can tell waiting from transfer"
    return found


def tables(run: Run, media: Medium) -> Iterator[Block]:
    yield _collectives(run, media)
    yield _layers(run, _folded(run.layers), "layers, repeats folded", media)
    yield _operators(run, media)
    yield _layers(run, run.layers, "every layer", Medium.PAGE)
    fused = [
        [name_cell(k.name), Cell(", ".join(k.operators)), Cell(", ".join(map(short_path, k.lines))), Cell(k.file or "")]
        for k in run.fused_kernels
    ]
    header = ["name", "operators", "lines", "generated code"]
    yield Table(header, fused, tuple(header), "fused kernels", media=Medium.PAGE)
    holders = [*run.memory.layers, *run.memory.lines] if run.memory else []
    rows = [[name_cell(holder.name), Cell(size(holder.bytes), holder.bytes)] for holder in holders]
    yield Table(["layer or line", "size"], rows, title="memory held at the peak", media=Medium.PAGE)


def _folded(layers: list[Layer]) -> list[Layer]:
    """Numbered siblings become one row. A layer that only wraps another is left out."""
    alike, types = defaultdict(list), {layer.name: layer.type for layer in layers}
    for layer in layers:
        alike[folded_name(layer.name), layer.type, types.get(layer.parent or "")].append(layer)
    rows = [
        Layer(
            name=name if len(own) > 1 else own[0].name,
            type=kind,
            parent=own[0].parent,
            flops=sum(layer.flops or 0 for layer in own),
            **{
                key: sum(getattr(layer, key) for layer in own)
                for key in ("count", "kernel_us", "backward_us", "host_us")
            },
        )
        for (name, kind, _), own in alike.items()
    ]
    parents = {layer.name: layer for layer in layers}
    wrappers = {
        row.parent
        for row in rows
        if row.parent in parents and _CHILD_SHARE < row.kernel_us / (parents[row.parent].kernel_us or 1) <= 1
    }
    return sorted(
        (row for row in rows if row.name not in wrappers), key=lambda row: (-row.kernel_us, -(row.flops or 0))
    )


def _layers(run: Run, layers: list[Layer], title: str, media: Medium) -> Table:
    rows = [
        [
            *(name_cell(layer.name), Cell(layer.type if media == Medium.PAGE else ""), count_cell(layer.count)),
            *(time_cell(None if run.simulated else us or None) for us in (layer.kernel_us, layer.backward_us)),
            *(time_cell(layer.host_us), Cell(flops(layer.flops), layer.flops or 0)),
        ]
        for layer in layers
    ]
    header = ["name", "type", "calls", "kernels", "backward", "host", "work"]
    return Table(header, rows, ("name", "type"), title, terminal_rows=TOP_ROWS, media=media)


def _shapes(row: OperatorShape) -> str:
    """The first two inputs that are more than a bias or a scale. The JSON has them all."""
    shown = [shape for shape in row.shapes if len(shape) > 1] or [shape for shape in row.shapes if shape]
    return " ".join(dict.fromkeys("x".join(map(str, shape)) for shape in shown[:2]))


def _operators(run: Run, media: Medium) -> Table:
    rows = [
        [
            name_cell(
                f"{re.sub('^aten::_?(native_)?', '', row.name)} {_shapes(row)} {(row.dtype or '').replace('loat', '')}"
            ),
            *(count_cell(row.count), time_cell(None if run.simulated else row.kernel_us)),
            Cell(NO_VALUE if row.peak_share is None else f"{row.peak_share:.0%}", row.peak_share or 0),
            *(Cell(row.limit or NO_VALUE), time_cell(row.lost_us)),
        ]
        for row in run.operator_shapes
    ]
    header = ["name", "calls", "kernels", "of peak", "limit", "lost"]
    return Table(header, rows, title="operators by shape", terminal_rows=TOP_ROWS, media=media)


def _collectives(run: Run, media: Medium) -> Table:
    rows = [
        [
            *(Cell(row.name), count_cell(row.count), Cell(size(row.bytes), row.bytes or 0)),
            *map(time_cell, (row.time_us, row.exposed_us, row.waiting_us)),
            *(
                Cell(row.waits_for or NO_VALUE),
                Cell(f"{size(row.bus_bytes_per_s)}/s" if row.bus_bytes_per_s else NO_VALUE),
            ),
        ]
        for row in run.collectives
    ]
    header = ["name", "calls", "size", "time", "exposed", "waiting", "for", "bus"]
    return Table(header, rows, title="collectives", is_open=True, terminal_rows=TOP_ROWS, media=media | Medium.SCREENS)
