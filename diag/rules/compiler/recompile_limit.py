from diag.evidence import Probe, SignalKind
from diag.rules import needs
from diag.rules.compiler.guard_fixes import cause_and_fix
from diag.rules.models import generates_with_transformers
from diag.rules.rule import Effect, Rule, Trial, Verdicts
from diag.rules.run_data import RunData

RULE = Rule(
    code="recompile-limit",
    topic="a function that hit the recompile limit",
    meaning="A function was compiled so many times that Dynamo gave up. Calls that fit no earlier variant run eagerly, "
    "with no further warning.",
    evidence="Dynamo's own check reports that the limit is reached, and names the last guard that failed.",
    fix="Remove the cause of the recompiles. If the variants are few and wanted, raise "
    "torch._dynamo.config.recompile_limit.",
    needs_to_rule_out=(needs.probe(Probe.LIMIT_AND_FALLBACKS),),
    explains=Effect.HOST_TIME,
    trials=(
        Trial("dynamic-shapes", "recompile"),
        Trial("recompile-limit"),
        Trial("static-cache", suits=generates_with_transformers),
    ),
)
_RAISE_IT = "If the variants are few and wanted, raise torch._dynamo.config.recompile_limit."


def find(data: RunData) -> Verdicts:
    for signal, *_ in data.grouped(SignalKind.RECOMPILE_LIMIT):
        cause, fix = cause_and_fix([signal], is_repeated=True)
        message = f"{signal.subject}() hit the recompile limit, and new variants now run eagerly."
        yield RULE.finding(
            f"{message} The last recompile had this cause: {signal.text}.",
            signal.at,
            fix=fix and f"{fix} {_RAISE_IT}",
            cause=cause,
        )
