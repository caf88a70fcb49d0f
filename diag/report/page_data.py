"""What the page's scripts draw: each run's timeline, call tree and layers."""

from collections import Counter
from typing import Any

from diag.report.call_tree import frame_label
from diag.report.wording import TIME_WORDS, detailed_runs, short_path
from diag.results import Results, Run
from diag.store import as_json

MAX_RUNS = 8
MAX_TIMELINE_BYTES = 6_000_000  # packed; so that the page stays under 10 MB


def drawn_runs(results: Results) -> list[Run]:
    drawn, n_bytes = list[Run](), 0
    for run in detailed_runs(results, MAX_RUNS)[:MAX_RUNS] if not results.sweep else ():
        n_bytes += sum(len(step.lanes) for kind in run.timeline.kinds for step in kind.steps) if run.timeline else 0
        if run.timeline and (len(drawn) < 2 or n_bytes <= MAX_TIMELINE_BYTES):
            drawn.append(run)
    return drawn


def as_script_data(results: Results) -> str:
    """JSON for a script element, in which only "<" can end the data early."""
    drawn = drawn_runs(results)
    data = {
        "id": f"{results.created} {results.target} {[run.time_us() for run in drawn]}",
        "words": TIME_WORDS,
        "shared_step": _shared_step(drawn),
        "runs": [
            _of_run(run, any(run is other for other in drawn))
            for run in ([] if results.sweep else detailed_runs(results, MAX_RUNS))
        ],
    }
    return as_json(data).decode().replace("<", "\\u003c")


def _of_run(run: Run, is_drawn: bool) -> dict[str, Any]:
    layers = _nearest_layers(run)
    return {
        "name": run.name,
        "timeline": run.timeline if is_drawn else None,
        "parents": [(layer.name, layer.parent) for layer in run.layers],
        "calls": [
            {
                "name": short_path(f"{call.file}:{call.line}, in {call.name}") if call.file else call.name,
                "label": frame_label(call, layers[call.parent] if call.parent is not None else ""),
                "owner": f"{call.file}:{call.line}" if call.file else call.name if call.kind == "layer" else "",
                **{key: getattr(call, key) for key in ("kind", "parent", "total_us")},
            }
            for call in run.calls
        ],
    }


def _nearest_layers(run: Run) -> list[str]:
    found: list[str] = []
    for call in run.calls:
        found.append(call.name if call.kind == "layer" else "" if call.parent is None else found[call.parent])
    return found


def _shared_step(runs: list[Run]) -> int | None:
    """Ranks and GPUs are compared by eye, so they open on one step: one that all have, and most find typical."""
    are_of_one_trace = len(runs) > 1 and len({run.trace for run in runs}) == 1 and runs[0].trace
    if len({run.rank for run in runs} - {None}) < 2 and not are_of_one_trace:
        return None
    steps = [step for run in runs if run.timeline for kind in run.timeline.kinds for step in kind.steps if step.number]
    drawn, typical = Counter(step.number for step in steps), Counter(s.number for s in steps if s.is_typical)
    return max(drawn, key=lambda number: (drawn[number], typical[number]), default=None)
