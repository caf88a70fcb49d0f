from diag.rules import needs
from diag.rules.rule import Blind, Role, Rule, Verdicts
from diag.rules.run_data import RunData

RULE = Rule(
    code="output-mismatch",
    meaning="The backend's outputs differ from the baseline's by more than their precision explains.",
    evidence="diag runs each backend once more, untimed, from the same weights, buffers and inputs.",
    fix="Do not rely on this backend's speed until the difference is understood. The backends compile:eager and "
    "compile:aot_eager show which stage of the compiler causes it.",
    role=Role.REMARK,
    needs=(needs.real_device, needs.live_run),
)


def find(data: RunData) -> Verdicts:
    outputs = data.evidence.workload.outputs
    if outputs is None:
        raise Blind("only `diag profile` compares outputs")
    if outputs.status == "not comparable":
        raise Blind(outputs.detail)
    if outputs.status == "mismatch":
        yield RULE.finding(f"Outputs differ from the baseline's: {outputs.detail}.", data.evidence.workload.model_at)
