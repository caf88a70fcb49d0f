"""Adds to the call tree the lines that are known only from samples of a stack. Their time comes out of other nodes."""

from collections.abc import Sequence

import numpy as np

from diag.analysis.breakdown.call_tree import CallTree, Floats, Node
from diag.analysis.timeline.intervals import Intervals
from diag.evidence import SampledCall, SampledStack
from diag.trace import names


def add_loader_workers(tree: CallTree, stacks: Sequence[SampledStack]) -> None:
    """They share the step's wait for the loader."""
    if len(waits := np.flatnonzero(tree.named(names.WORKER_LOADER))):
        loader = int(waits[tree.host_us[waits].argmax()])
        _add(tree, loader, stacks, tree.host_us * (np.arange(len(tree)) == loader), tree.host_us[loader])


def add_sampled_lines(tree: CallTree, stacks: Sequence[SampledStack]) -> None:
    """They share the Python that lies in no other call. A sample may have been in an operator, so that is the limit."""
    python_us = tree.host_us_in(tree.steps.attribution.host_thread.get("python", Intervals.of()))
    _add(tree, 0, stacks, python_us * ((tree.kind == Node.STEP) | tree.named(names.FORWARD)), tree.steps.wall_us)


def _add(tree: CallTree, parent: int, stacks: Sequence[SampledStack], available_us: Floats, sampled_us: float) -> None:
    nodes: dict[tuple[SampledCall, ...], int] = {(): parent}
    rows: list[tuple[int, int, int, int]] = []
    times_us, all_us = np.zeros(sum(len(stack.calls) for stack in stacks)), sum(stack.us for stack in stacks)
    for stack in (stack for stack in stacks if stack.calls):
        for depth, call in enumerate(stack.calls, 1):
            if stack.calls[:depth] not in nodes:
                nodes[stack.calls[:depth]] = len(tree) + len(rows)
                text = names.line_name(call.file, call.line or 0) if call.file else call.function
                tree.names += [text] * (text not in tree.names)
                tree.functions |= {f"{call.file}:{call.line}": call.function} if call.function else {}
                kind = Node.LINE if call.file else Node.FUNCTION
                rows.append((nodes[stack.calls[: depth - 1]], tree.depth[parent] + depth, kind, tree.names.index(text)))
        times_us[nodes[stack.calls] - len(tree)] += stack.us / all_us * sampled_us
    if not (times_us.any() and available_us.any()):
        return
    taken = available_us * min(times_us.sum() / available_us.sum(), 1) / np.maximum(tree.host_us, 1e-9)
    added: dict[str, np.ndarray] = dict(zip(("parent", "depth", "kind", "name"), np.array(rows).T, strict=True))
    added |= {column: np.full(len(rows), -1) for column in ("role", "origin")}
    added |= {column: np.zeros(len(rows)) for column in ("count", "kernel_us", "launches")}
    added["is_sampled"] = np.ones(len(rows), dtype=bool)
    for column in ("host_us", "step_us"):
        own_us = getattr(tree, column)
        added[column] = times_us[: len(rows)] / times_us.sum() * (own_us * taken).sum()
        own_us *= 1 - taken
    for column, values in added.items():
        setattr(tree, column, np.append(getattr(tree, column), values))
