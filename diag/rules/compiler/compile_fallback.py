from diag.evidence import Probe, SignalKind
from diag.rules import needs
from diag.rules.rule import Rule, Verdicts
from diag.rules.run_data import RunData

RULE = Rule(
    code="compile-fallback",
    topic="a function that failed to compile",
    meaning="The compiler failed on a function, the error was suppressed, and the function runs eagerly.",
    evidence="Dynamo logs a WON'T CONVERT warning.",
    fix="Set torch._dynamo.config.suppress_errors = False to see the error, and then fix or exclude that code.",
    needs_to_rule_out=(needs.probe(Probe.LIMIT_AND_FALLBACKS),),
)


def find(data: RunData) -> Verdicts:
    for signal, *_ in data.grouped(SignalKind.FALLBACK):
        # Dynamo logs a break that it cannot resume from in the same words.
        if not any(_is_about(signal.text, found.text) for found in data.signals(SignalKind.BREAK)):
            yield RULE.finding(f"Compiling {signal.subject}() failed, so it runs eagerly: {signal.text}", signal.at)


def _is_about(error: str, graph_break: str) -> bool:
    reason = error.partition("Unsupported: ")[2]
    return bool(reason) and reason[:40] in graph_break
