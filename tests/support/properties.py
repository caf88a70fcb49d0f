"""What must hold between the figures of any one run."""

from collections import Counter

import pytest


def assert_one_set_of_figures(run):
    step, calls = run.step, run.calls
    slack = 1e-6 * step.wall_us + 0.01
    assert (calls[0].parent, calls[0].total_us) == (None, pytest.approx(step.wall_us, abs=slack))
    for column in ("total_us", "host_us", "kernel_us"):
        below = Counter()
        for number, call in enumerate(calls[1:], 1):
            assert call.parent < number
            below[call.parent] += getattr(call, column)
        for number, call in enumerate(calls):
            assert -slack <= below[number] <= getattr(call, column) + slack, (column, call)
            assert column != "total_us" or call.self_us == pytest.approx(call.total_us - below[number], abs=slack)
    assert run.on_gpu or calls[0].kernel_us == pytest.approx(step.kernel_us, abs=slack)
    for table in (run.kernels, run.operators, run.modules, run.lines, run.operator_shapes):
        assert sum(row.kernel_us for row in table) <= calls[0].kernel_us + slack
    _assert_one_time_for_an_operator(run, slack)
    children = Counter()
    for layer in run.layers:
        children[layer.parent] += layer.kernel_us
    assert children[None] <= calls[0].kernel_us + slack
    assert all(children[layer.name] <= layer.kernel_us + slack for layer in run.layers)
    assert sum(step.phases_us.values()) <= step.wall_us + slack
    assert all((finding.cost_us or 0) <= max(step.wall_us, run.time_us()) + slack for finding in run.findings)
    host_side = ("slow-line", "hot-spot", "dataloader", "guards", "host-sync", "graph-break", "cuda-graphs")
    assert all(each.step_us >= run.floor_us - slack for each in run.predictions if each.change in host_side)


def _assert_one_time_for_an_operator(run, slack):
    by_name, by_shape = {row.name: row.kernel_us for row in run.operators}, Counter()
    for row in run.operator_shapes:
        by_shape[row.name] += row.kernel_us
    assert all(us <= by_name[name] + slack for name, us in by_shape.items() if name in by_name)
    if not run.on_gpu:
        assert all(row.kernel_us == pytest.approx(by_name[row.name]) for row in run.kernels if row.name in by_name)
