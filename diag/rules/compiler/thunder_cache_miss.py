from diag.evidence import Probe, SignalKind
from diag.rules import needs
from diag.rules.compiler.repeats import repeated_compiles
from diag.rules.rule import Rule, Verdicts
from diag.rules.run_data import RunData

RULE = Rule(
    code="thunder-cache-miss",
    topic="Thunder compiling again",
    meaning="An input or attribute failed Thunder's prologue, so Thunder traced and compiled the function again.",
    evidence="Thunder's cache gains an entry. The reason comes from running the earlier entry's prologue "
    "on the new call.",
    fix="Keep shapes and Python values the same from call to call: pad inputs, and pass numbers as tensors.",
    needs_to_rule_out=(needs.probe(Probe.THUNDER_MISSES),),
)


def find(data: RunData) -> Verdicts:
    yield from repeated_compiles(RULE, data, SignalKind.THUNDER_MISS, "missed Thunder's cache")
