"""Fills in the typed fields that records saved before those fields lack, from the words that stood for them then."""

import statistics

from diag.evidence import Evidence, Probe
from diag.results import Results


def upgrade_evidence(evidence: Evidence) -> Evidence:
    if evidence.options:
        return evidence
    evidence.backend = evidence.environment.get("backend")
    if evidence.backend and evidence.name.partition("#")[0] != evidence.backend:
        evidence.fixes = evidence.name.split("+")
    if evidence.on_gpu and not evidence.accelerator:
        evidence.accelerator = "cuda"
    evidence.thunder_prologue = (evidence.guards or "").startswith("Thunder")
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
