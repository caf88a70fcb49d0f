from diag.evidence import Probe, SignalKind
from diag.rules import needs
from diag.rules.rule import Rule, Verdicts
from diag.rules.run_data import RunData

RULE = Rule(
    code="backend-no-effect",
    topic="a backend that changed nothing",
    meaning="The backend ran without an error and changed nothing, so its time is the baseline's.",
    evidence="Each backend checks its own effect: that the weights or the attention changed, or that a graph ran.",
    fix="Check that the backend supports this model, and that the step calls the model's forward.",
    needs_to_rule_out=(needs.probe(Probe.BACKEND_EFFECT),),
)


def find(data: RunData) -> Verdicts:
    for signal in data.signals(SignalKind.NO_EFFECT):
        yield RULE.finding(f"{signal.subject} had no effect: {signal.text}.", signal.at)
