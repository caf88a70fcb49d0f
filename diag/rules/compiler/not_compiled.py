from diag.evidence import Probe, SignalKind
from diag.rules import needs
from diag.rules.rule import Rule, Trial, Verdicts
from diag.rules.run_data import RunData

RULE = Rule(
    code="not-compiled",
    topic="compiled code that never runs",
    meaning="Compilation was asked for, and no compiled code ran. The usual cause is torch.compile(m).generate(): "
    "generate belongs to the original model and calls its original forward.",
    evidence="The compiled wrapper was never entered, or it was entered and Dynamo traced nothing.",
    fix="The step calls the original model, as generate() does. Call the compiled wrapper itself, or compile the "
    "method that runs: model.forward = torch.compile(model.forward).",
    needs_to_rule_out=(needs.probe(Probe.UNUSED_WRAPPERS),),
    trials=(Trial("compile-forward"),),
)


def find(data: RunData) -> Verdicts:
    for signal in data.signals(SignalKind.WRAPPER_UNUSED):
        yield RULE.finding(f"The compiled {signal.subject} was never called, so the step ran without it.", signal.at)
    for signal in data.signals(SignalKind.NOTHING_COMPILED):
        message = f"The compiled {signal.subject} was called, but Dynamo compiled nothing."
        fix = "Compile model.forward, not a bare container with .compile(), and check that Dynamo is not disabled."
        yield RULE.finding(message, signal.at, fix=fix)
