from diag.evidence import Probe, SignalKind
from diag.rules import needs
from diag.rules.compiler.repeats import reasons
from diag.rules.rule import Rule, Verdicts
from diag.rules.run_data import RunData

RULE = Rule(
    code="thunder-split",
    topic="a graph that Thunder had to split",
    meaning="thunderfx split a graph around operators that Thunder does not support. Each piece has its own prologue.",
    evidence="thunderfx records each split and its reason.",
    fix="Replace the operator with one that Thunder supports, or move it to the start or end of the model.",
    needs_to_rule_out=(needs.probe(Probe.THUNDER_SPLITS),),
)


def find(data: RunData) -> Verdicts:
    for group in data.grouped(SignalKind.THUNDER_SPLIT):
        message = f"thunderfx split the graph into {group[0].subject}: {reasons(group)}."
        yield RULE.finding(message, group[0].at, per_step=sum(signal.count for signal in group))
