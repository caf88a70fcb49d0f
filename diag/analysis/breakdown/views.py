"""The call tree as the results have it: whole, and summed by kernel, operator, module and line."""

from collections.abc import Callable

import numpy as np

from diag.analysis.breakdown.call_tree import CallTree, Floats, Node
from diag.results import Call, Row
from diag.trace import names
from diag.trace.names import Role
from diag.trace.timeline import Ints, Mask

MAX_ROWS = 300


def largest_nodes(tree: CallTree, limit: int) -> Ints:
    """Each after its parent."""
    times_us = np.maximum.reduce([tree.inclusive(own) for own in (tree.step_us, tree.host_us, tree.kernel_us)])
    return np.sort(np.lexsort((tree.depth, -times_us))[:limit])


def as_calls(tree: CallTree, kept: Ints) -> list[Call]:
    """What is left out counts as its parent's own time."""
    total_us, host_us, kernel_us = map(tree.inclusive, (tree.step_us, tree.host_us, tree.kernel_us))
    is_kept = np.isin(np.arange(len(tree)), kept)
    self_us = tree.inclusive(tree.step_us, stops=is_kept)
    return [
        Call(
            name=tree.label(node),
            kind=Node(tree.kind[node]).name.lower(),  # type: ignore[arg-type]
            file=place[0] if (place := tree.place(node)) else None,
            line=place[1] if place else None,
            parent=parent if node else None,
            count=float(tree.count[node]),
            total_us=float(total_us[node]),
            self_us=float(self_us[node]),
            host_us=float(host_us[node]),
            kernel_us=float(kernel_us[node]),
            is_sampled=bool(tree.is_sampled[node]),
        )
        for node, parent in zip(kept.tolist(), np.searchsorted(kept, tree.parent[kept]).tolist(), strict=True)
    ]


def kernel_nodes(tree: CallTree) -> Mask:
    """On a CPU, the operators that compute."""
    if tree.steps.view.is_asynchronous:
        return tree.kind == Node.KERNEL
    return (tree.role == Role.COMPUTE) & (tree.kernel_us > 0)


def host_overhead_us(tree: CallTree) -> Floats:
    """On a CPU, an operator's own time is its kernel time."""
    return tree.host_us if tree.steps.view.is_asynchronous else tree.host_us - tree.kernel_us


def by_kernel(tree: CallTree) -> list[Row]:
    rows = _rows(tree, np.where(kernel_nodes(tree), np.arange(len(tree)), -1), names.plain_name)
    return _largest([Row(name=row.name, count=row.count, kernel_us=row.kernel_us) for row in rows])


def by_operator(tree: CallTree) -> list[Row]:
    return _largest(_rows(tree, operator_of(tree), names.plain_name))


def operator_of(tree: CallTree) -> Ints:
    """Each operator itself, and each kernel's. Otherwise -1."""
    node = np.where(tree.kind == Node.KERNEL, tree.parent, np.arange(len(tree)))
    return np.where(np.isin(tree.kind[node], (Node.OPERATOR, Node.BACKWARD)), node, -1)


def by_module(tree: CallTree) -> list[Row]:
    """By class, without the time in submodules."""
    return _largest(_rows(tree, tree.owner(Node.LAYER), lambda text: names.parse_layer(text)[1]))


def by_line(tree: CallTree) -> list[Row]:
    lines = {tree.text(node): tree.place(node) for node in np.flatnonzero(tree.kind == Node.LINE)}
    return _largest(_rows(tree, tree.owner(Node.LINE), lambda text: "{}:{}".format(*lines[text] or (text, 0))))


def _rows(tree: CallTree, owner: Ints, label: Callable[[str], str]) -> list[Row]:
    owned, is_owner = owner >= 0, owner == np.arange(len(tree))
    columns = (tree.count * is_owner, tree.kernel_us, host_overhead_us(tree), tree.launches)
    used, row = np.unique(tree.name[owner[owned]], return_inverse=True)
    sums = np.column_stack([np.bincount(row, column[owned], len(used)) for column in columns])
    totals: dict[str, np.ndarray] = {}
    for key, amounts in zip((label(tree.names[name]) for name in used.tolist()), sums, strict=True):
        totals[key] = totals.get(key, 0) + amounts
    has_launches = tree.steps.view.is_asynchronous
    return [
        Row(name=key, count=count, kernel_us=kernel_us, host_us=host_us, launches=launches if has_launches else None)
        for key, (count, kernel_us, host_us, launches) in ((key, each.tolist()) for key, each in totals.items())
    ]


def _largest(rows: list[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: (-row.kernel_us - (row.host_us or 0), -row.count, row.name))[:MAX_ROWS]
