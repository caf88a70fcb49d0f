"""Brings the records that earlier releases saved into today's form."""

import operator
import re
import statistics
from typing import Any

import msgspec

from diag.evidence import Evidence, GuardChange, Probe, SignalKind
from diag.results import Contents, DrawnSteps, Label, Lane, Results, RunTimeline, StepTimeline
from diag.results.timeline import packed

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


class _FirstLane(msgspec.Struct):
    name: str
    spans: list[tuple[float, float, int, int]]  # start and length in µs, label, class


class _FirstTimeline(msgspec.Struct):
    """One step, as 0.1.0 saved it. A label has the name, the shapes and the line, each on a line of its own."""

    wall_us: float
    lanes: list[_FirstLane]
    labels: list[str]
    classes: list[str]
    thinned: int = 0
    title: str = "a typical step"
    others: list["_FirstTimeline"] = []
    contents: Contents | None = None


def timeline_from(saved: dict[str, Any]) -> RunTimeline:
    if "kinds" in saved:
        return msgspec.convert(saved, RunTimeline)
    first = msgspec.convert(saved, _FirstTimeline)
    return RunTimeline(kinds=[_drawn(step) for step in (first, *first.others)], contents=first.contents)


def _drawn(saved: _FirstTimeline) -> DrawnSteps:
    texts, labels, lanes = {"": 0}, dict[Label, int](), []
    for lane in saved.lanes:
        spans = sorted(lane.spans)
        starts, ends = ([round((start + share * length) * 1e3) for start, length, *_ in spans] for share in (0, 1))
        own = [_label(saved.labels[label], saved.classes[kind], texts) for *_, label, kind in spans]
        delays, lengths = list(map(operator.sub, starts, [0, *starts])), list(map(operator.sub, ends, starts))
        lanes.append(Lane(lane.name, delays, lengths, [labels.setdefault(label, len(labels)) for label in own]))
    number = re.match(r"step (\d+)(, )?", saved.title)
    step = StepTimeline(
        number=int(number[1]) if number else None,
        description=saved.title[number.end() if number else 0 :],
        is_typical="typical" in saved.title,
        wall_ns=round(saved.wall_us * 1e3),
        lanes=packed(lanes),
        left_out=saved.thinned,
    )
    return DrawnSteps(texts=list(texts), labels=list(labels), steps=[step])


def _label(text: str, kind: str, texts: dict[str, int]) -> Label:
    name, *rest = text.split("\n")
    shapes = rest.pop(0) if rest and rest[0].startswith("[") else ""
    name_id, shapes_id, line_id = (texts.setdefault(each, len(texts)) for each in (name, shapes, "".join(rest)))
    return Label(kind, name_id, shapes_id, line=line_id)


def upgrade_results(results: Results) -> Results:
    for run in results.runs:
        if run.traced and run.traced.steps_from == "the whole trace":
            run.traced.is_steps = False
    for timing in (run.timing for run in results.runs if run.timing and run.timing.rounds_us):
        timing.mean_us = timing.mean_us or statistics.fmean(timing.rounds_us)
    return results
