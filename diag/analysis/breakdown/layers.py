"""The call tree by named layer, each with its children and its backward pass, and what each layer and line runs."""

from collections import Counter, defaultdict

import numpy as np

from diag.analysis.breakdown.call_tree import CallTree, Floats, Node
from diag.analysis.breakdown.operators.calls import OperatorCalls
from diag.analysis.breakdown.source_lines import table_name
from diag.analysis.breakdown.views import host_overhead_us, kernel_nodes, operator_of
from diag.results import Contents, Layer
from diag.trace import names
from diag.trace.builder import Interner

MAX_LAYERS = 2000
MAX_OWNERS, MAX_CONTENTS = 600, 12


def _parent_layers(tree: CallTree) -> dict[int, int]:
    """By name id, parents first. A layer that is shared, or run again in backward, has one place."""
    layers = np.flatnonzero(tree.kind == Node.LAYER)
    above, in_backward = tree.nearest(tree.kind == Node.LAYER)[tree.parent], tree.within(tree.kind == Node.BACKWARD)
    found: dict[int, int] = {}
    for node in layers[np.argsort(in_backward[layers], kind="stable")].tolist():
        found.setdefault(int(tree.name[node]), int(tree.name[above[node]]) if above[node] >= 0 else -1)
    return found


def by_layer(tree: CallTree, calls: OperatorCalls) -> list[Layer]:
    if not (parent_of := _parent_layers(tree)):
        return []
    owner, in_backward = tree.owner(Node.LAYER), tree.within(tree.kind == Node.BACKWARD)

    def with_children(amounts: Floats) -> Floats:
        totals = np.bincount(tree.name[owner[owner >= 0]], amounts[owner >= 0], len(tree.names))
        for layer, parent in reversed(parent_of.items()):
            if parent >= 0:
                totals[parent] += totals[layer]
        return totals

    flops = np.bincount(calls.node, calls.model_flops, len(tree)) / len(tree.steps.typical)
    columns = (tree.kernel_us, tree.kernel_us * in_backward, host_overhead_us(tree), flops)
    kernel_us, backward_us, host_us, flops = map(with_children, columns)
    forward_us = tree.step_us * ~in_backward
    total_us, backward_total_us = with_children(forward_us), with_children(tree.step_us * in_backward)
    self_us = np.bincount(tree.name[owner[owner >= 0]], forward_us[owner >= 0], len(tree.names))
    counts = np.bincount(tree.name, tree.count * ~in_backward, len(tree.names))
    rows = [
        Layer(
            name=names.parse_layer(tree.names[own])[0],
            type=names.parse_layer(tree.names[own])[1],
            parent=names.parse_layer(tree.names[parent])[0] if parent >= 0 else None,
            count=float(counts[own]),
            total_us=float(total_us[own]),
            self_us=float(self_us[own]),
            backward_total_us=float(backward_total_us[own]),
            kernel_us=float(kernel_us[own]),
            backward_us=float(backward_us[own]),
            host_us=float(host_us[own]),
            flops=float(flops[own]) if calls.groups else None,
        )
        for own, parent in parent_of.items()
    ]
    return sorted(rows, key=lambda row: (-row.kernel_us, -(row.flops or 0), -row.host_us))[:MAX_LAYERS]


def contents_of(tree: CallTree) -> Contents | None:
    """The operators and kernels of each layer, with its children, and of each of the user's lines."""
    if not np.isin(tree.kind, (Node.LAYER, Node.LINE)).any():
        return None
    name, kernels, parent_of = np.append(tree.name, -1), np.flatnonzero(kernel_nodes(tree)), _parent_layers(tree)
    pairs = list(zip(name[operator_of(tree)[kernels]].tolist(), name[kernels].tolist(), strict=True))
    counts, times_us = (defaultdict[int, Counter[tuple[int, int]]](Counter) for _ in range(2))
    for kind in (Node.LAYER, Node.LINE):
        columns = (name[tree.owner(kind)[kernels]], tree.count[kernels], tree.kernel_us[kernels])
        for pair, holder, count, us in zip(pairs, *(column.tolist() for column in columns), strict=True):
            while holder >= 0:
                counts[holder][pair] += count
                times_us[holder][pair] += us
                holder = parent_of.get(holder, -1)
    used = Interner()
    rows = {
        table_name(tree.names[owner]): [
            (used.ids[pair[0]], used.ids[pair[1]], round(float(counts[owner][pair]), 2), round(float(us), 2))
            for pair, us in times_us[owner].most_common(MAX_CONTENTS)
        ]
        for owner in sorted(times_us, key=lambda owner: -times_us[owner].total())[:MAX_OWNERS]
    }
    return Contents([table_name(tree.names[each]) if each >= 0 else "" for each in used.values()], rows)
