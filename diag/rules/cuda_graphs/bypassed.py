from diag.evidence import Probe
from diag.rules import needs
from diag.rules.rule import Effect, Rule, Verdicts
from diag.rules.run_data import RunData

RULE = Rule(
    code="cudagraph-bypassed",
    topic="running the model without its CUDA graphs",
    meaning="The script has captured its model in CUDA graphs of its own, and then calls the model without them.",
    evidence="Under `diag run`, the model has more eager calls than replays, counted from the first replay on. The "
    "cost is the GPU's idle time in steps that replay nothing.",
    fix="Capture a graph for that shape too, or pad the input to one that has a graph.",
    needs_to_rule_out=(needs.probe(Probe.GRAPH_CAPTURES),),
    explains=Effect.ALL_HOST_TIME,
)
_MAX_SHAPES = 8


def find(data: RunData) -> Verdicts:
    own = data.evidence.graphs.own
    if own.eager_calls <= own.replays:  # a server's prefills run eagerly, and are far fewer than its decoding steps
        return
    has_graph, is_timed = own.eager_shape in own.captured_shapes, data.run.step and not data.run.simulated
    captured = ", ".join(map(str, sorted(own.captured_shapes)[-_MAX_SHAPES:]))
    why = (
        ""
        if has_graph
        else f" Its input of shape {own.eager_shape} has no CUDA graph. The largest captured shapes are {captured}."
    )
    yield RULE.finding(
        f"The model ran eagerly in {own.eager_calls} of {own.eager_calls + own.replays} steps.{why}",
        own.eager_at,
        cost_us=data.step.avoidable_idle_us() if is_timed and not data.steps.view.ops.in_graph.any() else None,
        fix="Find the condition that leads to this call and not to replay()." if has_graph else None,
    )
