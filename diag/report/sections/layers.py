"""One table of the call tree's layers, with total and self time."""

from collections import defaultdict
from dataclasses import replace

from diag.report.blocks import Cell, Table, count_cell, time_cell
from diag.report.call_tree import folded_name
from diag.report.wording import name_cell
from diag.results import Layer, Run
from diag.units import flops

TOP_ROWS = 8
_SUMMED = ("count", "total_us", "self_us", "backward_total_us", "kernel_us", "backward_us", "host_us", "flops")
_KEY = (
    "Total time is a layer's part of the step, as in the flame graph. Self time leaves out the layers inside it. "
    "Kernel time, host time and work include those layers and the backward pass. A name with * sums numbered layers."
)


def layers(run: Run) -> Table:
    rows = []
    for group in sorted(_numbered_siblings(run.layers), key=lambda group: _order(_summed(group))):
        rows.append(_row(run, _summed(group), group))
        for layer in sorted(group, key=_order) if len(group) > 1 else ():
            cell, *rest = _row(run, layer, [layer])
            rows.append([replace(cell, is_member=True), *rest])
    header = ["name", "type", "calls", "total time", "self time", "backward", "kernel time", "host time", "work"]
    return Table(header, rows, ("name", "type"), "layers", terminal_rows=TOP_ROWS, key=_KEY)


def _numbered_siblings(found: list[Layer]) -> list[list[Layer]]:
    alike, types = defaultdict(list), {layer.name: layer.type for layer in found}
    for layer in found:
        alike[folded_name(layer.name), layer.type, types.get(layer.parent or "")].append(layer)
    return list(alike.values())


def _summed(group: list[Layer]) -> Layer:
    if len(group) == 1:
        return group[0]
    known = [key for key in _SUMMED if getattr(group[0], key) is not None]
    sums = {key: sum(getattr(layer, key) or 0 for layer in group) for key in known}
    return Layer(name=folded_name(group[0].name), type=group[0].type, parent=group[0].parent, **sums)


def _order(layer: Layer) -> tuple[float, float]:
    return -((layer.total_us or 0) + (layer.backward_total_us or 0)), -layer.kernel_us


def _row(run: Run, layer: Layer, members: list[Layer]) -> list[Cell]:
    """A trace names a layer by its class and a number, so there its parent tells it from others of that class."""
    is_named_by_class = layer.name.startswith(f"{layer.type}_")
    kind = f"in {folded_name(layer.parent)}" if is_named_by_class and layer.parent else layer.type
    return [
        name_cell(layer.name, type="layer", names=[member.name for member in members]),
        *(Cell(kind), count_cell(layer.count), time_cell(layer.total_us), time_cell(layer.self_us)),
        time_cell(layer.backward_total_us or None),
        *(time_cell(None if run.simulated else layer.kernel_us), time_cell(layer.host_us)),
        Cell(flops(layer.flops), layer.flops or 0),
    ]
