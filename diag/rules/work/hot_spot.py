from collections.abc import Iterator

import numpy as np

from diag.analysis.breakdown.call_tree import Floats, Node
from diag.analysis.breakdown.heavy_calls import HeavyCall
from diag.analysis.prediction.forecast import Remedy
from diag.analysis.timeline.intervals import Intervals
from diag.results import Finding
from diag.rules import needs
from diag.rules.host.activities import activity_in
from diag.rules.host.python_time import LEAST_US, is_one_line, operator_loops, python_calls
from diag.rules.rule import Effect, Role, Rule, Verdicts
from diag.rules.run_data import RunData
from diag.rules.work.work_outside_model import OUTSIDE_SHARE
from diag.trace.timeline import Mask
from diag.units import duration

RULE = Rule(
    code="hot-spot",
    meaning="One call or operator takes a large share of the step, and no other finding explains why.",
    evidence="In the call tree: a call whose Python is spread over several lines and takes over 15% of the step; or "
    "a line or an operator that takes over half of it with its backward pass, or 30% outside the model. The dense "
    "products, convolutions and attention of a model's layers are its own work, and do not count.",
    fix="Check that the step needs this result. If it does, compute it less often, on less data, or with a cheaper "
    "operator.",
    role=Role.UNEXPLAINED,
    needs=(needs.host_times, needs.operators),
    needs_to_rule_out=(needs.real_device, needs.kernel_names),
    explains=Effect.HOST_TIME,
)
HOT_SHARE = 0.5  # in a small healthy model, the loss or dropout can take over a third
_EXPLAINING_SHARE = 0.25  # of its time: a finding's cost is what a fix gains, and not all the time that it is about
_FEW_OPERATORS = 3  # in a step with fewer kinds, one of them is bound to take most of it
_FIXES = {
    "python": "Check that the step needs this result. If it does, compute it less often, keep it between steps, or "
    "move it to a DataLoader's workers or to tensor operators.",
    "sparse": "If the matrix is in COO layout, convert it once with .to_sparse_csr() and reuse that.",
    "product": "Make the product smaller, or compute only the rows that are read. On a GPU, run it in 16 bits.",
    "host-operator": "Run that operator on the GPU, or in a DataLoader's workers. Neither a CUDA graph nor a faster "
    "kernel would shorten it.",
}


def find(data: RunData) -> Verdicts:
    for call in python_calls(data, operator_loops(data)):
        if not is_one_line(call) and not _is_explained(data, call.nodes, call.us):
            yield from _python_call(data, call)
    weights, is_sparse, on_host = _operator_weights(data)
    for nodes, us in _hot_operators(data, weights):
        if not _is_explained(data, nodes, us):
            yield _operator(data, weights * nodes, is_sparse, on_host)


def _python_call(data: RunData, call: HeavyCall) -> Verdicts:
    at, activity = data.location_of(call.node), activity_in(data.tree, call.nodes)
    assumes = "All of that call's time goes. On a CPU the rest may speed up too, by an amount that is unknown."
    work = data.tree.instants(call.nodes)
    yield Remedy("hot-spot", "Without the call", assumes, work, may_warm_up=True, file=at.file, line=at.line)
    yield RULE.finding(
        f"{'The loop around this line' if call.is_loop else 'This call'} takes {duration(call.us)}, "
        f"{call.us / data.step.wall_us:.0%} of the step. "
        f"It {activity.doing if activity else 'runs Python or NumPy code'}.",
        at,
        cost_us=call.us,
        per_step=call.runs,
        fix=activity.fix if activity else _FIXES["python"],
        cause="python",
    )


def _operator_weights(data: RunData) -> tuple[Floats, Mask, Mask]:
    """Each operator's time with its backward pass, unless it is the model's own work; which are sparse; and which
    run on the host beside a GPU."""
    tree, code, calls, view = data.tree, data.user_code, data.calls, data.steps.view
    called = tree.nearest(code.is_called_operator)
    on_host = (called >= 0) & (tree.inclusive(tree.launches)[called] == 0) & view.is_asynchronous
    times_us = tree.step_us
    if view.is_asynchronous:
        computing = data.steps.attribution.host_thread["dispatch"]
        times_us = np.where(on_host, data.exposed_by_node(computing), tree.step_us * (tree.kind == Node.KERNEL))
    is_sparse = np.zeros(len(tree), dtype=bool)
    for group in (group for group in calls.groups if group.inputs.is_sparse):
        is_sparse[called[calls.node[np.searchsorted(calls.event, group.events)]]] = True
    is_sparse = tree.within(is_sparse | tree.named("aten::_sparse"))
    is_dense_product = tree.within(code.is_product) & ~is_sparse
    # A line that makes one product by itself, beside the layers' own, can be changed by itself.
    products = np.flatnonzero(code.is_product & code.is_called_operator & (tree.cause(Node.LINE) == called))
    lines = tree.name[tree.nearest(tree.kind == Node.LINE)[products]]
    is_lone = (np.bincount(lines)[lines] == 1) & (tree.count[products] <= 1) & code.on_lines(code.is_line)[products]
    lone = np.isin(called, products[is_lone]) & (len(products) > 1) & (tree.kind == Node.LAYER).any()
    is_generated = ~np.array(["::" in name for name in tree.names])[tree.name[called]]
    counted = (called >= 0) & ~is_generated & (~is_dense_product | lone[tree.cause(Node.LINE)])
    return np.bincount(tree.cause(Node.LINE), times_us * counted, len(tree)), is_sparse, on_host


def _hot_operators(data: RunData, weights: Floats) -> Iterator[tuple[Mask, float]]:
    """The user's calls, and then each operator wherever it runs."""
    tree, code = data.tree, data.user_code
    hot_us, outside_us = (max(share * data.step.wall_us, LEAST_US) for share in (HOT_SHARE, OUTSIDE_SHARE))
    left, operator = weights.copy(), np.append(tree.name, len(tree.names))[tree.nearest(code.is_called_operator)]
    is_only_work = len(np.unique(tree.name[code.is_called_operator & (tree.inclusive(tree.kernel_us) > 0)]))
    if is_only_work < _FEW_OPERATORS and not (
        tree.steps.view.is_asynchronous and (weights * (tree.kind != Node.KERNEL)).sum() > hot_us
    ):
        return
    for call in code.heavy_calls(weights, outside_us):
        if call.us > hot_us or code.is_outside_model[call.node]:
            left[call.nodes] = 0
            yield call.nodes, call.us
    totals = np.bincount(operator, left)[: len(tree.names)]
    if totals.max(initial=0) > hot_us:
        yield (operator == totals.argmax()) & (left > 0), float(totals.max())


def _operator(data: RunData, weights: Floats, is_sparse: Mask, on_host: Mask) -> Finding:
    tree, code, us = data.tree, data.user_code, float(weights.sum())
    kinds = {"host-operator": on_host, "sparse": is_sparse, "product": tree.within(code.is_product)}
    cause = next((kind for kind, nodes in kinds.items() if 2 * weights[nodes].sum() > us), "operator")
    what = {
        "host-operator": ", which runs on the CPU while the GPU works or waits",
        "sparse": ", a sparse operator",
        "product": ", a matrix product",
    }
    nodes = np.flatnonzero(weights)
    return RULE.finding(
        f"{duration(us)}, {us / data.step.wall_us:.0%} of the step, goes to operators here, most of all to "
        f"{code.costliest_operator(weights)}{what.get(cause, '')}.",
        data.heaviest_line(nodes, weights[nodes]),
        cost_us=us,
        fix=_FIXES.get(cause),
        cause=cause,
    )


def _is_explained(data: RunData, nodes: Mask, us: float) -> bool:
    """By a finding at one of its lines or callers, or by one whose evidence covers it."""
    tree, ops = data.tree, data.steps.view.ops
    own = {tree.place(line) for line in np.unique(tree.nearest(tree.kind == Node.LINE)[nodes])}
    above = {tree.place(line) for line in np.flatnonzero(tree.inclusive(nodes))}
    launched = np.append(nodes, False)[tree.op_node]
    instants = Intervals.of(ops.start[launched], ops.end[launched]) or tree.instants(nodes)
    for finding, rule in data.findings_so_far():
        place = (finding.file, finding.line)
        is_covered = rule.spans is not None and 2 * (rule.spans(data.steps) & instants).total > instants.total
        if finding.cost_us is None:
            if place in own or is_covered:
                return True
        elif finding.cost_us > _EXPLAINING_SHARE * us and (place in above or is_covered):
            return True
    return False
