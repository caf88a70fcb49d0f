"""For pytest."""

from diag.gates import enforce
from diag.results import Results
from diag.rules.catalogue import known_codes

_ABOUT_THE_MACHINE = ("noisy-timing", "cpu-contention")


def assert_no_findings(results: Results, *codes: str) -> None:
    """Fails on these findings, or where they could not be looked for. With none named, on any that was found."""
    __tracebackhide__ = True
    found = {finding.code for run in results.runs for finding in run.findings}
    enforce(results, known_codes(codes) or [code for code in found if code not in _ABOUT_THE_MACHINE])
    assert all(run.status == "ok" for run in results.runs), [run.error for run in results.runs]
