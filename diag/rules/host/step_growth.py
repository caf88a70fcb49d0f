from collections import Counter

import numpy as np

from diag.analysis.memory import kept_across_steps
from diag.analysis.stacks import forward_origins, lines_of
from diag.analysis.steps import Steps
from diag.analysis.work import backward_nodes, count_starting
from diag.evidence import HostLog, Location
from diag.rules.rule import Rule, Verdicts
from diag.rules.run_data import RunData
from diag.units import count, size

RULE = Rule(
    code="step-growth",
    meaning="Something grows from step to step, so the loop gets slower or runs out of memory.",
    evidence="Counts that rise in every step: of backward nodes, hooks, or the tokens that the model is given. Or "
    "tensors that outlive the next step, while the process's memory rises to match.",
    fix="Detach what is carried from one step to the next, as in state = state.detach().",
)
MIN_STEPS = 4
MOST_STEPS = 0.8
LEAST_LEAK_BYTES = 250_000


def find(data: RunData) -> Verdicts:
    steps = data.steps
    nodes = count_starting(steps.view, backward_nodes(steps.view), steps.windows.marker_start, steps.windows.marker_end)
    graph_grows = len(nodes) >= MIN_STEPS and bool((np.diff(nodes) > 0).all())
    if graph_grows:
        backward_us = data.step.phases_us.get("backward", 0)
        yield RULE.finding(
            f"The steps grow, and so does the autograd graph: backward runs {count(float(np.diff(nodes).mean()))} more "
            "nodes each time, because it reaches into earlier steps.",
            _carried_over(data, data.stacks) if data.stacks else None,
            cost_us=backward_us * (1 - np.diff(nodes).mean() / nodes.mean()),
            cause="autograd-graph",
        )
    yield from _seen_while_timing(data, data.host_log, graph_grows)


def _carried_over(data: RunData, stacks: Steps) -> Location:
    """The line whose operators a later step differentiates."""
    view, nodes = stacks.view, backward_nodes(stacks.view)
    origins = forward_origins(view, nodes)
    made_in, run_in = (stacks.windows.marker_of(view.host.start[events]) for events in (origins, nodes))
    carried = origins[(origins >= 0) & (made_in < run_in)]
    # A trace links an operator only to its first backward pass. Then the graph goes on past the step's first operator.
    lines = Counter(lines_of(view, carried if len(carried) else np.sort(origins[origins >= 0])[:1]))
    return data.location(max(lines, key=lines.__getitem__, default=None))


def _seen_while_timing(data: RunData, log: HostLog, graph_grows: bool) -> Verdicts:
    steps, widths = data.evidence.timed_steps, np.array(log.token_widths)
    if steps >= MIN_STEPS and log.added_hooks >= MOST_STEPS * steps:
        yield RULE.finding(
            f"Each step adds hooks that stay: {log.added_hooks:,} in {steps:,} steps. Each runs in every later step.",
            data.evidence.set_at.get("hook"),
            fix="Register the hook once, before the loop, or call remove() on its handle.",
            cause="hooks",
        )
    if len(widths) >= MIN_STEPS and (np.diff(widths) == 1).mean() >= MOST_STEPS:
        yield RULE.finding(
            f"Each call gets one more token, up to {widths.max():,} here, so the whole sequence is computed again.",
            log.called_at,
            fix="Use a KV cache, and pass only the new token. In transformers, that is use_cache=True.",
            cause="sequence",
        )
    if data.stacks and steps >= MIN_STEPS and not graph_grows:
        kept_bytes, line = kept_across_steps(data.stacks)
        if kept_bytes >= LEAST_LEAK_BYTES and log.added_bytes > kept_bytes * steps / 2:
            yield RULE.finding(
                f"Memory grows by {size(kept_bytes)} in each step. This line makes most of what is kept.",
                data.location(line),
                fix="Keep numbers rather than tensors, as with .item(), or .detach() what you must keep.",
                cause="memory",
            )
