"""The call tree for a reader: as a flame graph, and as a short list of its largest parts."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath

from diag.results import Call, Run
from diag.units import duration, kernel_label

MAX_DEPTH = 12
NARROWEST = 0.4  # percent
_WRAPS = 0.97  # of a call's time: with that much in one child, the flame graph shows only the child
_OPENED_ABOVE, _NAMED_ABOVE, _MAX_PARTS = 0.5, 0.05, 4  # shares of the step


@dataclass
class Frame:
    name: str  # as the tables and the timeline have it
    label: str
    detail: str
    depth: int
    left: float
    width: float


def folded_name(layer: str) -> str:
    """One name for numbered siblings."""
    return re.sub(r"(?<![^._])\d+(?![^.])", "*", layer)


def _label(call: Call) -> str:
    return f"{PurePath(call.file).name}:{call.line}" if call.file else kernel_label(call.name)


def _children(run: Run) -> defaultdict[int | None, list[int]]:
    children = defaultdict(list)
    for number in sorted(range(len(run.calls)), key=lambda number: -run.calls[number].total_us):
        children[run.calls[number].parent].append(number)
    return children


def flame_graph(run: Run) -> list[Frame]:
    calls, children = run.calls, _children(run)

    def frames(parent: int, depth: int, left: float) -> Iterator[Frame]:
        for number in children[parent] if depth < MAX_DEPTH else ():
            call, width = calls[number], 100 * calls[number].total_us / calls[0].total_us
            if call.kind in ("function", "range") and is_wrapper(number):
                yield from frames(number, depth, left)
            elif width >= NARROWEST:
                name = f"{call.file}:{call.line}" if call.file else call.name
                detail = f"{f'in {call.name}, ' * bool(call.file)}{duration(call.total_us)}, {width:.0f}% of the step"
                yield Frame(name, _label(call), detail, depth, left, width)
                yield from frames(number, depth + 1, left)
            left += width

    def is_wrapper(number: int) -> bool:
        return any(calls[child].total_us > _WRAPS * calls[number].total_us for child in children[number][:1])

    return list(frames(0, 0, 0)) if calls and calls[0].total_us else []


def largest_parts(run: Run) -> list[tuple[str, float]]:
    """Each with its share of the step. No part lies in another, and one that holds most of the step is opened."""
    calls, children = run.calls, _children(run)
    if not (calls and calls[0].total_us):
        return []
    parts, own, placed = {"": [0]}, {}, [finding for finding in run.findings if finding.file]

    def share(numbers: list[int]) -> float:
        return sum(calls[number].total_us for number in numbers) / calls[0].total_us

    while share(parts[name := max(parts, key=lambda name: share(parts[name]))]) > _OPENED_ABOVE:
        inner = [child for number in parts[name] for child in children[number]]
        call = calls[parts[name][0]]
        is_named = any((f.file, f.line) == (call.file, call.line) and f.impact_us() > call.total_us / 2 for f in placed)
        is_leaf = is_named or call.kind == "operator" or share(inner) < share(parts[name]) / 2
        if not inner or (name and is_leaf):
            break
        own[f"{name} itself" if name else "code outside any recorded call"] = share(parts.pop(name)) - share(inner)
        for child in inner:
            label = folded_name(calls[child].name) if calls[child].kind == "layer" else _label(calls[child])
            parts.setdefault("the numbered layers" if label == "*" else label, []).append(child)
    shares = own | {name: share(numbers) for name, numbers in parts.items() if name}
    return [pair for pair in sorted(shares.items(), key=lambda pair: -pair[1])[:_MAX_PARTS] if pair[1] >= _NAMED_ABOVE]
