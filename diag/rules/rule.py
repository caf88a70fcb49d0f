"""What a rule is, and what its test may answer."""

from collections.abc import Iterator
from dataclasses import dataclass

from diag.analysis.predict import Remedy
from diag.evidence import Location
from diag.results import Finding


@dataclass(frozen=True)
class Magnitude:
    """How much of a fault there is, over its threshold or not, so that a comparison can tell whether it went."""

    amount: float


@dataclass(frozen=True)
class Note:
    """Worth knowing, and no fault of the steps."""

    text: str


# Beside its findings, a test yields the work that each fix would remove, where the gain can be predicted.
Verdicts = Iterator[Finding | Remedy | Magnitude | Note]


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
            per_step=None if per_step is None else float(per_step),
            cost_us=None if cost_us is None else float(cost_us),
            message=message,
            fix=fix or self.fix,
            cause=cause,
        )
