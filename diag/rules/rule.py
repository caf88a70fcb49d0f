"""What a rule is, and what its test may answer."""

from collections.abc import Iterator
from dataclasses import dataclass

from diag.analysis.predict import Remedy
from diag.evidence import Location
from diag.results import Finding

# A test yields its findings, and for each fix whose gain can be predicted, the work that the fix would remove.
Verdicts = Iterator[Finding | Remedy]


class Blind(Exception):
    """The evidence for a finding is missing, so its absence proves nothing. The message says why."""


@dataclass(frozen=True)
class Rule:
    code: str
    meaning: str
    evidence: str
    fix: str

    def finding(
        self,
        message: str,
        at: Location | None = None,
        *,
        cost_us: float | None = None,
        per_step: float | None = None,
        fix: str | None = None,
        cause: str | None = None,
        predicted: bool = False,
    ) -> Finding:
        at = at or Location()
        return Finding(
            code=self.code,
            basis="predicted" if predicted else "observed",
            file=at.file,
            line=at.line,
            source=at.source,
            library=at.library,
            per_step=per_step,
            cost_us=cost_us,
            message=message,
            fix=fix or self.fix,
            cause=cause,
        )
