"""The host's own work under the user's lines: loops of small operators, and Python that is more than glue."""

import numpy as np

from diag.analysis.breakdown.call_tree import Node
from diag.analysis.breakdown.heavy_calls import HeavyCall
from diag.analysis.timeline.events import called_operators
from diag.analysis.timeline.intervals import Intervals
from diag.rules.run_data import RunData
from diag.trace.names import Role

LINE_SHARE = 0.15  # of the step; the ordinary code around a small model stays under this
LEAST_US = 300  # less is within what the profiler's own cost blurs
MOST_GLUE_US = 100  # the Python that it takes to call one operator
LOOP_RUNS, LOOP_OPERATORS = 10, 30  # in one step: more than a model's few heads or branches come to
HIDDEN_LOOP_CALLS = 100  # of one operator in one run of a line, as in sum(tensor)
SMALL_OPERATOR_US = 25  # on a CPU; a longer one spends its time computing, and not on being called
TIGHT_LOOP_RUNS = 500  # of one line in one step: then the interpreter is the cost, and not what the loop calls


def least_us(data: RunData) -> float:
    return max(LINE_SHARE * data.step.wall_us, LEAST_US)


def operator_loops(data: RunData) -> list[HeavyCall]:
    """Each with its backward pass. Such a loop is plain to see, so it needs only half as much of the step."""
    tree, code = data.tree, data.user_code
    if not (code.is_line & ~tree.is_sampled).any():
        return []
    layer_calls = np.append(tree.count, 1)[tree.nearest(tree.kind == Node.LAYER)]
    repeats = (tree.kind == Node.LINE) & (tree.count >= LOOP_RUNS * layer_calls)
    line_runs = np.append(tree.count, 0)[tree.nearest(tree.kind == Node.LINE)]
    hidden = code.of_line(code.is_called_operator & (tree.count >= HIDDEN_LOOP_CALLS * line_runs)) > 0
    in_loop = code.on_lines((repeats | hidden) & ~tree.within(tree.role == Role.DATALOADER))
    cause = tree.cause(Node.LINE)
    weights = np.bincount(cause, data.exposed_by_node(_own_time(data)), len(tree)) * in_loop
    loops = []
    for call in code.heavy_calls(weights, least_us(data) / 2, LOOP_RUNS):
        n_operators = tree.count[call.nodes & code.is_called_operator].sum()
        are_small = (
            tree.steps.view.is_asynchronous or tree.kernel_us[call.nodes].sum() < SMALL_OPERATOR_US * n_operators
        )
        if n_operators >= LOOP_OPERATORS and are_small and call.us < 2 * MOST_GLUE_US * n_operators:
            nodes = (call.nodes & in_loop)[cause]
            loops.append(HeavyCall(call.node, nodes, call.us, call.runs, is_spread=False, is_loop=True))
    return loops


def python_calls(data: RunData, loops: list[HeavyCall]) -> list[HeavyCall]:
    """Outside the model, a line counts whole once its Python qualifies. Inside a loader, so do its operators."""
    tree, code, view = data.tree, data.user_code, data.steps.view
    if not (code.is_line & ~tree.is_sampled).any():
        return []
    all_us, in_loader = data.exposed_by_node(_own_time(data)), tree.within(tree.role == Role.DATALOADER)
    # A compiled graph's call runs the compiler's Python, such as its CUDA-graph manager, and not the user's.
    in_torch = view.covered(called_operators(view)) | view.covered(view.events(Role.GRAPH_CALL))
    python_us = np.where(in_loader, all_us, data.exposed_by_node(_own_time(data) - in_torch))
    is_operator = code.is_called_operator | (tree.kind == Node.BACKWARD)  # some backward nodes only pass a gradient on
    n_operators = tree.inclusive(tree.count * is_operator)[tree.nearest(tree.kind == Node.LINE)]
    counts = (code.of_line(python_us) > MOST_GLUE_US * n_operators) | code.is_outside_model | in_loader
    if not view.is_asynchronous:  # beside far longer operators, that time goes to freeing their large tensors
        counts &= code.of_line(python_us) > code.of_line(tree.kernel_us) / 2
    for loop in loops:
        counts &= ~loop.nodes
    weights = python_us * counts
    cost_us = np.where(code.is_outside_model & counts, all_us, weights)
    return [
        HeavyCall(c.node, c.nodes & counts, float(cost_us[c.nodes].sum()), c.runs, c.is_spread, c.is_loop)
        for c in code.heavy_calls(weights, least_us(data), TIGHT_LOOP_RUNS)
    ]


def is_one_line(call: HeavyCall) -> bool:
    return not call.is_spread or (call.is_loop and call.runs >= TIGHT_LOOP_RUNS)


def _own_time(data: RunData) -> Intervals:
    """Without the kinds of host time that have findings of their own."""
    steps = data.steps
    left = Intervals.of(steps.typical.marker_start, steps.typical.marker_end)
    for name in ("profiler", "compile", "guards", "waiting", "cuda_api"):
        left -= steps.attribution.host_thread[name]
    return left
