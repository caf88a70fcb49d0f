from diag.rules.rule import Blind, Rule, Verdicts
from diag.rules.run_data import NO_KERNEL_TIMES, RunData

RULE = Rule(
    code="output-mismatch",
    meaning="The backend's outputs differ from the baseline's by more than their precision explains.",
    evidence="An untimed pass from the same weights, buffers and inputs.",
    fix="Do not rely on this backend's speed until the difference is understood. compile:eager and "
    "compile:aot_eager show which stage brings it in.",
)


def find(data: RunData) -> Verdicts:
    outputs = data.evidence.outputs
    if data.simulated:
        raise Blind(NO_KERNEL_TIMES)
    data.require_probes()
    if outputs is None:
        raise Blind("only `diag profile` compares outputs")
    if outputs.status == "not comparable":
        raise Blind(outputs.detail)
    if outputs.status == "mismatch":
        yield RULE.finding(f"Outputs differ from the baseline's: {outputs.detail}.", data.evidence.model_at)
