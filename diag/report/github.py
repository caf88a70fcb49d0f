"""In GitHub Actions: findings as annotations at their lines, and the Markdown report as the job's summary."""

import os
import sys
from contextlib import suppress

from diag.report.markdown import as_markdown
from diag.results import Results
from diag.units import for_log


def report_to_github(results: Results) -> None:
    if os.environ.get("GITHUB_ACTIONS") != "true":
        return
    workspace = os.path.join(os.environ.get("GITHUB_WORKSPACE", os.getcwd()), "")
    for run in (run for run in results.runs if run.side != "baseline"):
        for finding in run.findings:
            place = {"file": finding.file.removeprefix(workspace), "line": finding.line} if finding.file else {}
            properties = place | {"title": f"{finding.code} ({run.name})"}
            listed = ",".join(f"{key}={_escaped(value, ':,')}" for key, value in properties.items())
            print(f"::warning {listed}::{_escaped(f'{finding.message} Fix: {finding.fix}')}", file=sys.stderr)
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        with suppress(OSError), open(summary, "a", encoding="utf-8", errors="replace") as file:
            file.write(as_markdown(results))


def _escaped(value: object, also: str = "") -> str:
    special = "%\n" + also
    return "".join(f"%{ord(letter):02X}" if letter in special else letter for letter in for_log(str(value)))
