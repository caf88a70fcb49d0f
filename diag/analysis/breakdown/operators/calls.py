"""The typical steps' operator calls, each with the time of its kernels."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from diag.analysis.breakdown.call_tree import CallTree
from diag.analysis.breakdown.operators.formulas import Cost, computing_dtype, cost_of
from diag.analysis.steps.typical import Steps
from diag.trace import names
from diag.trace.inputs import Inputs
from diag.trace.names import OpKind, Role
from diag.trace.timeline import Ints, Mask


@dataclass(frozen=True)
class Alike:
    """Calls of one operator with the same inputs. Figures are for one step."""

    name: str
    inputs: Inputs
    cost: Cost | None  # of one call
    events: Ints
    count: float
    kernel_us: float
    uses_tf32: bool

    @cached_property
    def dtype(self) -> str | None:
        return computing_dtype(self.name, self.inputs)


@dataclass(frozen=True)
class OperatorCalls:
    """The call tree's operators one by one, since calls that share a node may differ in their inputs."""

    steps: Steps
    event: Ints
    node: Ints
    kernel_ns: Ints
    uses_tf32: Mask

    @classmethod
    def of(cls, tree: CallTree) -> "OperatorCalls":
        view, size = tree.steps.view, len(tree.events)
        kernel_ns, uses_tf32, has_work = tree.event_kernel_ns, np.zeros(size, dtype=bool), tree.event_kernel_ns > 0
        if view.is_asynchronous:
            crosses = view.timeline.names_where(lambda name: name.startswith("Memcpy") and "DtoD" not in name)
            is_local = (view.ops.kind != OpKind.COMMUNICATION) & ~crosses[view.ops.name] & (tree.op_event >= 0)
            ops, row = view.ops.take(is_local), np.searchsorted(tree.events, tree.op_event[is_local])
            kernel_ns, has_work = np.bincount(row, ops.end - ops.start, size), np.bincount(row, None, size) > 0
            uses_tf32 = np.bincount(row, view.timeline.names_where(names.TF32_KERNEL)[ops.name], size) > 0
        kept = has_work & (view.host.role[tree.events] == Role.COMPUTE)
        return cls(tree.steps, tree.events[kept], tree.event_node[kept], kernel_ns[kept], uses_tf32[kept])

    @cached_property
    def groups(self) -> list[Alike]:
        """Empty for a trace without shapes."""
        timeline, host, per_step = self.steps.view.timeline, self.steps.view.host, self.steps.per_step
        rows = np.flatnonzero(host.inputs[self.event] >= 0)
        keys = (host.name[self.event[rows]].astype(np.int64) << 32) + host.inputs[self.event[rows]]
        order = np.argsort(keys, kind="stable")
        groups = []
        for own in np.split(rows[order], np.flatnonzero(np.diff(keys[order])) + 1) if len(rows) else ():
            name, inputs = timeline.host_name(self.event[own[0]]), timeline.inputs(self.event[own[0]])
            kernel_us, uses_tf32 = per_step(self.kernel_ns[own].sum()) / 1e3, bool(self.uses_tf32[own].any())
            cost = cost_of(name, inputs)
            groups.append(Alike(name, inputs, cost, self.event[own], per_step(len(own)), kernel_us, uses_tf32))
        return groups

    @cached_property
    def model_flops(self) -> np.ndarray:
        """For each call."""
        flops = np.zeros(len(self.event))
        for group in self.groups:
            if group.cost and group.cost.is_product:
                flops[np.searchsorted(self.event, group.events)] = group.cost.flops
        return flops

    def time_us(self, events: Ints) -> float:
        return self.steps.per_step(self.kernel_ns[np.isin(self.event, events)].sum()) / 1e3
