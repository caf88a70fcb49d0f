"""One typical step as rows of spans, small enough to draw."""

import numpy as np

from diag.analysis.device_view import DeviceView
from diag.analysis.intervals import Intervals
from diag.analysis.layers import LayerTree
from diag.analysis.stacks import lines_of, source_line, user_events
from diag.analysis.steps import Steps
from diag.results import Gap, Lane, StepTimeline
from diag.trace.names import (
    KERNEL_PREFIX,
    LAUNCH_ROLES,
    LAYER_PREFIX,
    MODULE_PREFIX,
    OPERATOR_ROLES,
    OpKind,
    Role,
    parse_layer,
)
from diag.trace.timeline import Ints
from diag.units import shorten

MAX_SPANS_A_LANE, MAX_OTHER_SPANS = 3000, 800
MAX_STREAMS, MAX_DEPTH = 6, 5


def idle_causes(steps: Steps) -> dict[str, Intervals]:
    """The device's idle time, by part, with host time by what the host was doing."""
    attribution = steps.attribution
    causes = {name: attribution.parts["host"] & instants for name, instants in attribution.host_thread.items()}
    causes["cuda_api"] |= causes.pop("launch_calls") | causes.pop("waiting")
    return causes | {part: attribution.parts[part] for part in ("launch", "unknown")}


def step_timelines(steps: Steps, stacks: Steps | None, gaps: list[Gap]) -> StepTimeline:
    """The most typical step. Beside it, those with the longest gaps, and one that has lines and layers."""
    usual, walls = _most_typical(steps), steps.windows.end - steps.windows.start
    picture = _drawn(steps, usual, f"step {usual + 1}, a typical one", MAX_SPANS_A_LANE)
    rows = dict.fromkeys([*(min(gap.step, len(walls)) - 1 for gap in gaps), int(walls.argmax())])
    picture.others = [_drawn(steps, row, f"step {row + 1}", MAX_OTHER_SPANS) for row in rows if row != usual]
    if stacks:
        picture.others.append(_drawn(stacks, _most_typical(stacks), "a step with lines and layers", MAX_OTHER_SPANS))
    return picture


def _most_typical(steps: Steps) -> int:
    walls = steps.typical.end - steps.typical.start
    return int(steps.typical_rows[np.argmin(np.abs(walls - walls.mean()))])


def _drawn(steps: Steps, row: int, title: str, max_spans: int) -> StepTimeline:
    view, host = steps.view, steps.view.host
    canvas = _Canvas(view, int(steps.windows.start[row]), int(steps.windows.end[row]), max_spans)

    def nested_lanes(title: str, events: Ints, kind: str) -> None:
        events = events[canvas.visible(host.start[events], host.end[events])]
        for _ in range(MAX_DEPTH):
            top = view.outermost(events)
            host_lane(title, {kind: top})
            events = np.setdiff1d(events, top)

    def host_lane(title: str, groups: dict[str, Ints]) -> None:
        canvas.lane(title, [(host.start[e], host.end[e], host.name[e], kind, e) for kind, e in groups.items()])

    host_lane(
        "ranges",
        {
            "range": view.outermost(view.events(Role.RANGE)),
            "dataloader": view.events(Role.DATALOADER),
            "compile": view.outermost(view.events(Role.COMPILE)),
            "guards": view.events(Role.GUARD),
        },
    )
    nested_lanes("compiled", view.events(Role.REGION), "range")  # a region inside another follows a graph break
    nested_lanes("layers", LayerTree(steps).spans, "layer")
    nested_lanes("your lines", user_events(view), "line")
    if view.is_asynchronous:
        host_lane("operators", {"dispatch": view.outermost(view.events(*OPERATOR_ROLES))})
        host_lane("CUDA calls", {"launch": view.events(*LAUNCH_ROLES), "waiting": view.events(Role.SYNC)})
        ops = view.ops.take(canvas.visible(view.ops.start, view.ops.end))
        streams, counts = np.unique(ops.stream, return_counts=True)
        shown = np.sort(streams[np.argsort(-counts, kind="stable")[:MAX_STREAMS]])
        canvas.thinned += int((~np.isin(ops.stream, shown)).sum())
        for stream in shown:
            groups = [(ops.take((ops.stream == stream) & (ops.kind == kind)), kind.name.lower()) for kind in OpKind]
            canvas.lane(
                f"stream {stream}", [(group.start, group.end, group.name, kind, group.launch) for group, kind in groups]
            )
    else:
        collectives = np.flatnonzero(host.having(Role.COLLECTIVE))
        host_lane("kernels", {"communication": collectives, "kernel": view.outermost(view.events(Role.COMPUTE))})
    causes = idle_causes(steps)
    canvas.lane(
        "GPU idle" if view.is_asynchronous and not view.is_simulated else "overhead",
        [(idle.starts, idle.ends, None, cause, None) for cause, idle in causes.items()],
    )
    return canvas.step_timeline(title)


class _Canvas:
    def __init__(self, view: DeviceView, start: int, end: int, max_spans: int) -> None:
        self.view, self.start, self.end, self.max_spans = view, start, end, max_spans
        self.lanes: list[Lane] = []
        self.labels: dict[str, int] = {}
        self.classes: dict[str, int] = {}
        self.thinned = 0
        self._known_texts: dict[object, str] = {}

    def visible(self, starts: Ints, ends: Ints) -> Ints:
        return np.flatnonzero((ends > self.start) & (starts < self.end))

    def lane(self, title: str, groups: list[tuple[Ints, Ints, Ints | None, str, Ints | None]]) -> None:
        rows = [self.visible(starts, ends) for starts, ends, *_ in groups]
        lengths = np.concatenate([(group[1] - group[0])[shown] for group, shown in zip(groups, rows, strict=True)])
        kept = np.zeros(len(lengths), dtype=bool)
        kept[np.argsort(-lengths, kind="stable")[: self.max_spans]] = True
        self.thinned += int((~kept).sum())
        spans = []
        masks = np.split(kept, np.cumsum([len(shown) for shown in rows])[:-1])
        for (starts, ends, name_ids, kind, events), shown, mask in zip(groups, rows, masks, strict=True):
            shown = shown[mask]
            left, right = np.maximum(starts[shown], self.start), np.minimum(ends[shown], self.end)
            texts = (
                [kind] * len(shown)
                if name_ids is None or events is None
                else self._texts(name_ids[shown], events[shown])
            )
            for a, b, text in zip(left.tolist(), right.tolist(), texts, strict=True):
                label = self.labels.setdefault(text, len(self.labels))
                spans.append(
                    ((a - self.start) / 1e3, (b - a) / 1e3, label, self.classes.setdefault(kind, len(self.classes)))
                )
        if spans:
            self.lanes.append(Lane(title, spans))

    def _texts(self, name_ids: Ints, events: Ints) -> list[str]:
        """The name, and on further lines the shapes and the user's line, where the trace has them."""
        if not len(events):
            return []
        timeline, texts = self.view.timeline, []
        lines = lines_of(self.view, np.maximum(events, 0)) if len(self.view.host.start) else [None] * len(events)
        recorded = (
            np.where(events >= 0, self.view.host.inputs[events], -1).tolist() if len(self.view.host.start) else events
        )
        for name, event, line, inputs in zip(name_ids.tolist(), events.tolist(), lines, recorded, strict=True):
            key = (name, inputs, line if event >= 0 else None)
            if key not in self._known_texts:
                shapes = [list(shape) for shape in timeline.inputs(event).shapes if shape] if event >= 0 else []
                place = "{}:{}".format(*line) if line and event >= 0 else ""
                parts = (_plain(timeline.names[name]), " ".join(map(str, shapes)), place)
                self._known_texts[key] = "\n".join(dict.fromkeys(filter(None, parts)))
            texts.append(self._known_texts[key])
        return texts

    def step_timeline(self, title: str) -> StepTimeline:
        labels = list(self.labels)
        wall_us = (self.end - self.start) / 1e3
        return StepTimeline(
            wall_us=wall_us,
            lanes=self.lanes,
            labels=labels,
            classes=list(self.classes),
            thinned=self.thinned,
            title=title,
        )


def _plain(name: str) -> str:
    """As the tables have it, so that a row can find its spans."""
    if name.startswith(LAYER_PREFIX):
        return parse_layer(name)[0]
    line = source_line(name)
    return "{}:{}".format(*line) if line else shorten(name.removeprefix(KERNEL_PREFIX).removeprefix(MODULE_PREFIX), 600)
