"""Brings the records that earlier releases saved into today's form."""

import re
import statistics
from typing import Any

import msgspec

from diag.evidence import Evidence, GuardChange, Probe, SignalKind
from diag.results import Results

_CHANGES_IN_WORDS = {
    GuardChange.GRAD_MODE: r"setting changed \((grad_mode|.*inference)|requires_grad changed|\.training changed",
    GuardChange.SETTING: r"global setting changed",
    GuardChange.LAZY_ATTRIBUTE: r"is no longer None|hasattr",
    GuardChange.SHAPE: r"\.shape\[|\.size\(\)|\.stride\(\)",
    GuardChange.LAYOUT: r"memory layout",
    GuardChange.DTYPE: r"^the (dtype|rank|device or mode) of",
    GuardChange.LENGTH: r"^len\(",
    GuardChange.NUMBER: r"changed from -?\d",
    GuardChange.OBJECT: r"changed from ['\"]|another object|the type of",
}


def evidence_from(saved: dict[str, Any]) -> Evidence:
    if "timing" in saved:
        return msgspec.convert(saved, Evidence)
    # Format 1 has all fields side by side. Each record takes its own, and passes over the rest.
    records = ("timing", "tracing", "workload", "compiler", "graphs", "memory_log", "hardware", "code")
    evidence = msgspec.convert(saved | dict.fromkeys(records, saved), Evidence)
    for signal in evidence.compiler.signals:
        if signal.kind in (SignalKind.RECOMPILE, SignalKind.RECOMPILE_LIMIT):
            signal.change = next((c for c, words in _CHANGES_IN_WORDS.items() if re.search(words, signal.text)), None)
    return evidence if evidence.options else _with_typed_fields(evidence)


def _with_typed_fields(evidence: Evidence) -> Evidence:
    """From the words that stood for them in the first release."""
    evidence.backend = evidence.environment.get("backend")
    if evidence.backend and evidence.name.partition("#")[0] != evidence.backend:
        evidence.fixes = evidence.name.split("+")
    if evidence.on_gpu and not evidence.accelerator:
        evidence.accelerator = "cuda"
    evidence.compiler.thunder_prologue = (evidence.compiler.guards or "").startswith("Thunder")
    for probe in Probe:
        for warning in [text for text in evidence.warnings if text.startswith(f"diag cannot see {probe.value} ")]:
            evidence.blind_probes[probe] = "its probe did not fit the library versions"
            evidence.warnings.remove(warning)
    return evidence


def upgrade_results(results: Results) -> Results:
    for run in results.runs:
        if run.traced and run.traced.steps_from == "the whole trace":
            run.traced.is_steps = False
    for timing in (run.timing for run in results.runs if run.timing and run.timing.rounds_us):
        timing.mean_us = timing.mean_us or statistics.fmean(timing.rounds_us)
    return results
