"""One typical step as rows of spans, small enough to draw."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import repeat

import numpy as np

from diag.analysis.breakdown.source_lines import lines_of, table_name
from diag.analysis.steps.typical import Steps
from diag.analysis.timeline.device_view import DeviceView
from diag.analysis.timeline.events import layer_events, user_events
from diag.analysis.timeline.intervals import Intervals
from diag.results import Gap, Lane, StepTimeline
from diag.trace.builder import Interner
from diag.trace.names import (
    LAUNCH_ROLES,
    OPERATOR_ROLES,
    OpKind,
    Role,
)
from diag.trace.timeline import Ints, grouped

MAX_SPANS_A_LANE, MAX_OTHER_SPANS, MAX_BRIEF_SPANS = 3000, 800, 200
MAX_STREAMS, MAX_DEPTH = 6, 5
_MAX_LEVELS_LOOKED_AT = 20


def idle_causes(steps: Steps) -> dict[str, Intervals]:
    """The device's idle time, by part, with host time by what the host was doing."""
    attribution = steps.attribution
    causes = {name: attribution.parts["host"] & instants for name, instants in attribution.host_thread.items()}
    causes["cuda_api"] |= causes.pop("launch_calls") | causes.pop("waiting")
    return causes | {part: attribution.parts[part] for part in ("launch", "unknown")}


def step_timelines(steps: Steps, gaps: list[Gap], findings: dict[str, Intervals], in_full: bool) -> StepTimeline:
    """The most typical step. Beside it, those with the longest gaps."""
    usual, walls, lanes = _most_typical(steps), steps.windows.end - steps.windows.start, _Lanes(steps, findings)
    picture = lanes.drawn(usual, f"step {usual + 1}, a typical one", MAX_SPANS_A_LANE if in_full else MAX_BRIEF_SPANS)
    if in_full:
        rows = dict.fromkeys([*(min(gap.step, len(walls)) - 1 for gap in gaps), int(walls.argmax())])
        picture.others = [lanes.drawn(row, f"step {row + 1}", MAX_OTHER_SPANS) for row in rows if row != usual]
    return picture


def _most_typical(steps: Steps) -> int:
    walls = steps.typical.end - steps.typical.start
    return int(steps.typical_rows[np.argmin(np.abs(walls - walls.mean()))])


@dataclass(frozen=True)
class _Spans:
    """Of one class, over the whole trace."""

    kind: str
    start: Ints
    end: Ints
    name: Ints | None = None
    event: Ints | None = None  # the host event, or -1
    label: str | None = None  # for spans without names; else their class


class _Lanes:
    def __init__(self, steps: Steps, findings: dict[str, Intervals]) -> None:
        self.steps, self.view = steps, steps.view
        view = steps.view
        ranges = {
            "range": view.outermost(view.events(Role.RANGE)),
            "dataloader": view.events(Role.DATALOADER),
            "compile": view.outermost(view.events(Role.COMPILE)),
            "guards": view.events(Role.GUARD),
        }
        self.lanes = [
            *((code, [_Spans("finding", at.starts, at.ends, label=code)]) for code, at in findings.items()),
            self._of_host("ranges", ranges),
            *self._nested("compiled", "range", view.events(Role.REGION)),  # one inside another follows a graph break
            *self._nested("layers", "layer", layer_events(view)),
            *self._nested("your lines", "line", user_events(view)),
            *self._of_work(),
            (
                "GPU idle" if view.is_asynchronous and not view.is_simulated else "overhead",
                [_Spans(cause, idle.starts, idle.ends) for cause, idle in idle_causes(steps).items()],
            ),
        ]

    def _of_host(self, title: str, groups: dict[str, Ints]) -> tuple[str, list[_Spans]]:
        host = self.view.host
        return title, [_Spans(kind, host.start[e], host.end[e], host.name[e], e) for kind, e in groups.items()]

    def _nested(self, title: str, kind: str, events: Ints) -> Iterator[tuple[str, list[_Spans]]]:
        """Where there are too many levels, those that only wrap the next give way."""
        levels: list[Ints] = []
        while len(events) and len(levels) < _MAX_LEVELS_LOOKED_AT:
            levels.append(self.view.outermost(events))
            events = np.setdiff1d(events, levels[-1], assume_unique=True)
        while len(levels) > MAX_DEPTH and _wraps(*map(self.view.covered, levels[:2])):
            del levels[0]
        for level in levels[:MAX_DEPTH]:
            yield self._of_host(title, {kind: level})

    def _of_work(self) -> Iterator[tuple[str, list[_Spans]]]:
        view = self.view
        if not view.is_asynchronous:
            collectives = np.flatnonzero(view.host.having(Role.COLLECTIVE))
            computing = view.outermost(view.events(Role.COMPUTE))
            yield self._of_host("kernels", {"communication": collectives, "kernel": computing})
            return
        yield self._of_host("operators", {"dispatch": view.outermost(view.events(*OPERATOR_ROLES))})
        yield self._of_host("CUDA calls", {"launch": view.events(*LAUNCH_ROLES), "waiting": view.events(Role.SYNC)})
        for stream, rows in grouped(view.ops.stream).items():
            groups = {kind.name.lower(): view.ops.take(rows[view.ops.kind[rows] == kind]) for kind in OpKind}
            yield f"stream {stream}", [_Spans(kind, g.start, g.end, g.name, g.launch) for kind, g in groups.items()]

    def drawn(self, row: int, title: str, max_spans: int) -> StepTimeline:
        canvas = _Canvas(self.view, int(self.steps.windows.start[row]), int(self.steps.windows.end[row]), max_spans)
        shown = [
            (name, [(group, canvas.visible(group)) for group in groups if len(group.start)])
            for name, groups in self.lanes
        ]
        sizes = [sum(len(rows) for _, rows in groups) for _, groups in shown]
        streams = sorted((n for n, (name, _) in enumerate(shown) if name.startswith("stream")), key=lambda n: -sizes[n])
        for number, (name, groups) in enumerate(shown):
            if number in streams[MAX_STREAMS:]:
                canvas.thinned += sizes[number]
            elif sizes[number]:
                canvas.lane(name, groups)
        return canvas.step_timeline(title)


def _wraps(outer: Intervals, inner: Intervals) -> bool:
    return inner.total > 0.9 * outer.total


class _Canvas:
    def __init__(self, view: DeviceView, start: int, end: int, max_spans: int) -> None:
        self.view, self.start, self.end, self.max_spans = view, start, end, max_spans
        self.lanes: list[Lane] = []
        self.labels, self.classes = Interner(), Interner()
        self.thinned = 0
        self._label_of: dict[object, int] = {}

    def visible(self, spans: _Spans) -> Ints:
        return np.flatnonzero((spans.end > self.start) & (spans.start < self.end))

    def lane(self, title: str, groups: list[tuple[_Spans, Ints]]) -> None:
        lengths = np.concatenate([spans.end[rows] - spans.start[rows] for spans, rows in groups])
        kept = np.zeros(len(lengths), dtype=bool)
        kept[np.argsort(-lengths, kind="stable")[: self.max_spans]] = True
        self.thinned += int((~kept).sum())
        drawn: list[tuple[float, float, int, int]] = []
        for spans, rows in groups:
            rows, kept = rows[kept[: len(rows)]], kept[len(rows) :]
            if len(rows):
                left, right = np.maximum(spans.start[rows], self.start), np.minimum(spans.end[rows], self.end)
                times = ((left - self.start) / 1e3).tolist(), ((right - left) / 1e3).tolist()
                drawn += zip(*times, self._labels(spans, rows), repeat(self.classes.ids[spans.kind]), strict=False)
        self.lanes.append(Lane(title, drawn))

    def _labels(self, spans: _Spans, rows: Ints) -> list[int]:
        if spans.name is None or spans.event is None:
            return [self.labels.ids[spans.label or spans.kind]] * len(rows)
        events, inputs = spans.event[rows], np.full(len(rows), -1)
        known = events >= 0
        inputs[known] = self.view.host.inputs[events[known]]
        lines = iter(lines_of(self.view, events[known]))
        places = [next(lines) if is_known else None for is_known in known.tolist()]
        keys = list(zip(spans.name[rows].tolist(), inputs.tolist(), places, strict=True))
        for key, event in dict(zip(keys, events.tolist(), strict=True)).items():
            if key not in self._label_of:
                self._label_of[key] = self.labels.ids[self._text(key[0], event, key[2])]
        return list(map(self._label_of.__getitem__, keys))

    def _text(self, name: int, event: int, line: tuple[str, int] | None) -> str:
        """The name, and on further lines the shapes and the user's line, where the trace has them."""
        timeline = self.view.timeline
        shapes = [list(shape) for shape in timeline.inputs(event).shapes if shape] if event >= 0 else []
        parts = (table_name(timeline.names[name]), " ".join(map(str, shapes)), "{}:{}".format(*line) if line else "")
        return "\n".join(dict.fromkeys(filter(None, parts)))

    def step_timeline(self, title: str) -> StepTimeline:
        return StepTimeline(
            wall_us=(self.end - self.start) / 1e3,
            lanes=self.lanes,
            labels=self.labels.values(),
            classes=self.classes.values(),
            thinned=self.thinned,
            title=title,
        )
