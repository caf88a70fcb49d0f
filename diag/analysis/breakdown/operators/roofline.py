"""Sets each operator against the least time in which the device could do its work."""

from collections import defaultdict
from dataclasses import dataclass

from diag.analysis.breakdown.operators.calls import Alike, OperatorCalls
from diag.gpus import BANDWIDTH, Peaks
from diag.results import OperatorShape, Roofline
from diag.trace import names
from diag.trace.names import OpKind

MAX_ROWS = 500
_LARGEST_MULTIPLE = 4096


@dataclass(frozen=True)
class Bound:
    """For one step."""

    compute_us: float
    bandwidth_us: float

    @property
    def us(self) -> float:
        return max(self.compute_us, self.bandwidth_us)


def bound_of(group: Alike, peaks: Peaks) -> Bound | None:
    cost, dtype = group.cost, group.dtype
    if not cost or BANDWIDTH not in peaks:
        return None
    bandwidth_us = cost.bytes * group.count / peaks[BANDWIDTH] * 1e6
    if not cost.is_product:
        return Bound(0, bandwidth_us)
    if dtype not in peaks:
        return None
    compute_us = cost.flops * group.count / peaks[dtype] * 1e6
    if dtype == "float32" and "tf32" in peaks and (group.uses_tf32 or 0 < group.kernel_us < compute_us):
        compute_us *= peaks["float32"] / peaks["tf32"]
    return Bound(compute_us, bandwidth_us)


def operator_shapes(calls: OperatorCalls, peaks: Peaks) -> list[OperatorShape]:
    """Those that lose the most time first. Calls that differ only in a scalar, such as a stride, share a row."""
    merged = defaultdict(list)
    for group in calls.groups:
        merged[group.name, group.inputs.listed or group.inputs.shapes, group.dtype, group.cost].append(group)
    rows = [_row(groups, peaks) for groups in merged.values()]
    return sorted(rows, key=lambda row: (-(row.lost_us or 0), -row.kernel_us, -(row.flops or 0), row.name))[:MAX_ROWS]


def _row(groups: list[Alike], peaks: Peaks) -> OperatorShape:
    first = groups[0]
    row = OperatorShape(
        name=first.name.removeprefix(names.KERNEL_PREFIX),
        shapes=[list(shape) for shape in first.inputs.listed or first.inputs.shapes],
        dtype=first.dtype,
        count=sum(group.count for group in groups),
        kernel_us=sum(group.kernel_us for group in groups),
    )
    if first.cost is None:
        return row
    row.flops, row.bytes = first.cost.flops * row.count, first.cost.bytes * row.count
    if row.kernel_us:
        row.flops_per_s, row.bytes_per_s = row.flops / row.kernel_us * 1e6, row.bytes / row.kernel_us * 1e6
    if bounds := [bound for group in groups if (bound := bound_of(group, peaks))]:
        row.limit = "compute" if bounds[0].compute_us > bounds[0].bandwidth_us else "bandwidth"
        if row.kernel_us:  # data that stays in a cache can beat the memory's bandwidth
            row.peak_share = min(sum(bound.us for bound in bounds) / row.kernel_us, 1)
            row.lost_us = row.kernel_us * (1 - row.peak_share)
    return row


def roofline(calls: OperatorCalls, peaks: Peaks, peaks_from: str | None, step_us: float) -> Roofline | None:
    if not calls.groups:
        return None
    steps, view = calls.steps, calls.steps.view
    found = Roofline(flops=steps.per_step(calls.model_flops.sum()), peaks=peaks, peaks_from=peaks_from)
    bounded = [(group, bound) for group in calls.groups if (bound := bound_of(group, peaks))]
    if view.is_simulated:
        found.lower_bound_us = sum(bound.us for _, bound in bounded) or None
        found.kernel_bound_at = _multiple_that_passes(bounded, step_us)
        return found
    ops = view.ops.take((steps.op_step >= 0) & (view.ops.kind == OpKind.KERNEL))
    lengths = ops.end - ops.start if view.is_asynchronous else calls.kernel_ns
    covered = [group for group, _ in bounded] if peaks else [group for group in calls.groups if group.cost]
    all_us = steps.per_step(lengths.sum()) / 1e3
    found.covered_share = min(sum(group.kernel_us for group in covered) / all_us, 1) if all_us else None
    if bounded:
        found.lower_bound_us = sum(min(bound.us, group.kernel_us) for group, bound in bounded)
        found.lost_us = sum(group.kernel_us for group in covered) - found.lower_bound_us
        products = [group for group in calls.groups if group.cost and group.cost.is_product]
        if products and step_us and all(bound_of(group, peaks) for group in products):
            found.flops_utilization = min(sum(bound.compute_us for _, bound in bounded) / step_us, 1)
    return found


def _multiple_that_passes(bounded: list[tuple[Alike, Bound]], host_us: float) -> float | None:
    """A product's bytes are taken for its weights', and an optimizer's work for fixed: neither grows with the batch."""

    def bound_us(multiple: float) -> float:
        return sum(
            max(bound.compute_us * multiple, bound.bandwidth_us * (1 if _is_fixed(group) else multiple))
            for group, bound in bounded
        )

    multiple = 1.0
    while bound_us(multiple) < host_us and multiple < _LARGEST_MULTIPLE:
        multiple *= 1.05
    return multiple if multiple < _LARGEST_MULTIPLE else None


def _is_fixed(group: Alike) -> bool:
    return bool(group.cost and group.cost.is_product) or group.name.startswith(("aten::addc", "aten::lerp"))
