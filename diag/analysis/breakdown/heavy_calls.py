"""Finds the user's calls that hold much of some kind of time, each at the level at which it can be changed."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from diag.analysis.breakdown.call_tree import CallTree, Floats, Node
from diag.analysis.timeline.events import layer_events
from diag.analysis.timeline.intervals import Intervals
from diag.trace import names
from diag.trace.names import Role
from diag.trace.timeline import Mask, grouped

MOST = 0.75  # of a call's time: with that much in the lines that it calls, they say it better
_IN_A_LOOP = 3  # runs for each of its caller's


@dataclass(frozen=True)
class HeavyCall:
    node: int  # its line, on the heaviest path there
    nodes: Mask  # all that it takes in
    us: float
    runs: float  # of its line, in one step
    is_spread: bool  # over several lines, of which none holds most
    is_loop: bool = False  # it is a loop's body, and not one line


class UserCode:
    """A line counts with the user's functions that it calls, up to any layer, loader, backward pass or optimizer."""

    def __init__(self, tree: CallTree) -> None:
        self.tree, self.is_line = tree, tree.kind == Node.LINE
        is_users_range = (tree.role == Role.RANGE) & ~tree.named("Optimizer.")
        self.is_framework = np.isin(tree.kind, (Node.LAYER, Node.RANGE, Node.BACKWARD)) & ~is_users_range
        self._holder = tree.nearest(self.is_line | self.is_framework)
        self._caller = np.append(-1, self._holder[tree.parent[1:]])
        self.calls_framework = tree.inclusive(self.is_framework) > 0
        # A function that runs the model, as train_step() does, is no one piece of work. Its lines stand alone.
        self._function = np.full(len(tree), -1)
        lines = np.flatnonzero(self.is_line)
        functions = [f"{self._caller[node]} {tree.label(node)}" for node in lines.tolist()]
        self._function[lines] = np.unique(functions, return_inverse=True)[1]
        self._stops = self.is_framework | np.isin(self._function, self._function[lines[self.calls_framework[lines]]])

    def of_line(self, values: Floats) -> Floats:
        """For each node, the sum over its innermost line, without the lines that this one calls. Zero with no line."""
        sums = np.bincount(self._holder + 1, values, len(self.tree) + 1) * np.append(False, self.is_line)
        return sums[self._holder + 1]

    def on_lines(self, lines: Mask) -> Mask:
        """The nodes whose innermost line is one of these."""
        return np.append(lines & self.is_line, False)[self._holder]

    @cached_property
    def is_called_operator(self) -> Mask:
        tree = self.tree
        is_operator = (tree.role == Role.COMPUTE) | tree.named("aten::")
        return is_operator & ~tree.within(is_operator)[tree.parent]

    @cached_property
    def is_product(self) -> Mask:
        is_named = np.append(self.tree.steps.view.timeline.names_where(names.DENSE_PRODUCT_OP), False)
        return (self.tree.role == Role.COMPUTE) & is_named[np.minimum(self.tree.name, len(is_named) - 1)]

    def costliest_operator(self, weights: Floats) -> str:
        tree = self.tree
        operator = tree.nearest(self.is_called_operator)
        operator = np.where(operator >= 0, operator, np.arange(len(tree)))
        return names.plain_name(tree.names[np.bincount(tree.name[operator], weights).argmax()])

    @cached_property
    def is_outside_model(self) -> Mask:
        """Lines that run no model and lie in none, and through which no gradient flows. None without a model."""
        tree, steps, host = self.tree, self.tree.steps, self.tree.steps.view.host
        is_model = (
            (tree.kind == Node.LAYER) | np.isin(tree.role, (Role.REGION, Role.OPAQUE)) | tree.named(names.FORWARD)
        )
        if not is_model.any():
            return np.zeros(len(tree), dtype=bool)
        # Where a script calls layer after layer itself, what lies between the layers is the model too.
        layers = steps.during(layer_events(steps.view))
        each = [layers[rows] for rows in grouped(steps.typical.marker_of(host.start[layers])).values()]
        between = Intervals.of([host.start[own].min() for own in each], [host.end[own].max() for own in each])
        is_between = 2 * self.of_line(tree.host_us_in(between)) > self.of_line(tree.host_us)
        has_gradient = self.of_line(np.bincount(tree.origin[tree.origin >= 0], minlength=len(tree))) > 0
        is_inside = tree.within(is_model | (tree.kind == Node.BACKWARD))
        return self.on_lines(~(is_inside | is_between | has_gradient | self.calls_framework))

    def heavy_calls(self, weights: Floats, least_us: float, tight_runs: float = np.inf) -> list[HeavyCall]:
        """A loop whose lines run `tight_runs` times in a step stays a loop. Another gives way to the call around it."""
        weights, kept = weights * self.on_lines(self.is_line), list[HeavyCall]()
        candidates = self._candidates(weights, least_us)
        for call in sorted(candidates, key=lambda call: (call.nodes.sum(), not call.is_loop)):
            inner = [other for other in kept if (other.nodes & call.nodes).any()]
            is_only_loop = len(inner) == 1 and inner[0].is_loop and inner[0].runs < tight_runs
            if (
                sum(other.us for other in inner) < MOST * call.us
                or (call.is_loop and len(inner) > 1)
                or (is_only_loop and not call.is_loop)
            ):
                kept = [*(other for other in kept if not any(other is each for each in inner)), call]
        return sorted(kept, key=lambda call: -call.us)

    def _candidates(self, weights: Floats, least_us: float) -> Iterator[HeavyCall]:
        """Each line, wherever it is called from, and the lines of each loop together."""
        tree = self.tree
        totals, own = tree.inclusive(weights, self._stops), self.of_line(weights)
        lines = np.flatnonzero(self.is_line & ((tree.count > 0) | tree.is_sampled))
        repeated = lines[tree.count[lines] >= _IN_A_LOOP * np.maximum(tree.count[self._caller[lines]], 1)]
        runs_model = np.isin(self._function[repeated], self._function[repeated[self.calls_framework[repeated]]])
        for is_loop, nodes, key in ((False, lines, tree.name), (True, repeated[~runs_model], self._function)):
            for members in (nodes[rows] for rows in grouped(key[nodes]).values()):
                if totals[members].sum() <= least_us or (is_loop and len(members) < 2):
                    continue
                is_member = np.isin(np.arange(len(tree)), members)
                inside = np.append(is_member, False)[tree.nearest(is_member | self._stops)]
                node, us = int(members[totals[members].argmax()]), float(weights[inside].sum())
                same_line = members[tree.name[members] == tree.name[node]]
                if us > least_us:
                    is_spread = bool(own[same_line].sum() < MOST * us)
                    yield HeavyCall(node, inside, us, float(tree.count[same_line].sum()), is_spread, is_loop)
