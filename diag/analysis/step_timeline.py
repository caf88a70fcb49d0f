"""One typical step as rows of spans, small enough to draw."""

import numpy as np

from diag.analysis.intervals import Intervals
from diag.analysis.steps import Steps
from diag.results import Lane, StepTimeline
from diag.trace.names import KERNEL_PREFIX, LAUNCH_ROLES, OPERATOR_ROLES, OpKind, Role
from diag.trace.timeline import Ints
from diag.units import kernel_label

MAX_SPANS_A_LANE = 3000
MAX_STREAMS = 6


def idle_causes(steps: Steps) -> dict[str, Intervals]:
    """The device's idle time, by part, with host time by what the host was doing."""
    attribution = steps.attribution
    causes = {name: attribution.parts["host"] & instants for name, instants in attribution.host_thread.items()}
    causes["cuda_api"] |= causes.pop("launch_calls") | causes.pop("waiting")
    return causes | {part: attribution.parts[part] for part in ("launch", "unknown")}


def step_timeline(steps: Steps) -> StepTimeline:
    view, host, typical = steps.view, steps.view.host, steps.typical
    walls = typical.end - typical.start
    chosen = int(np.argmin(np.abs(walls - walls.mean())))
    canvas = _Canvas(view.timeline.names, int(typical.start[chosen]), int(typical.end[chosen]))

    def host_lane(title: str, groups: dict[str, Ints]) -> None:
        canvas.lane(title, [(host.start[e], host.end[e], host.name[e], kind) for kind, e in groups.items()])

    host_lane(
        "ranges",
        {
            "range": view.outermost(view.events(Role.RANGE, Role.REGION)),
            "dataloader": view.events(Role.DATALOADER),
            "compile": view.outermost(view.events(Role.COMPILE)),
            "guards": view.events(Role.GUARD),
        },
    )
    if view.is_asynchronous:
        host_lane("operators", {"dispatch": view.outermost(view.events(*OPERATOR_ROLES))})
        host_lane("CUDA calls", {"launch": view.events(*LAUNCH_ROLES), "waiting": view.events(Role.SYNC)})
        ops = view.ops.take(canvas.visible(view.ops.start, view.ops.end))
        streams, counts = np.unique(ops.stream, return_counts=True)
        shown = np.sort(streams[np.argsort(-counts, kind="stable")[:MAX_STREAMS]])
        canvas.thinned += int((~np.isin(ops.stream, shown)).sum())
        for stream in shown:
            groups = [(ops.take((ops.stream == stream) & (ops.kind == kind)), kind.name.lower()) for kind in OpKind]
            canvas.lane(f"stream {stream}", [(group.start, group.end, group.name, kind) for group, kind in groups])
    else:
        collectives = np.flatnonzero(host.having(Role.COLLECTIVE))
        host_lane("kernels", {"communication": collectives, "kernel": view.outermost(view.events(Role.COMPUTE))})
    causes = idle_causes(steps)
    canvas.lane(
        "GPU idle" if view.is_asynchronous and not view.is_simulated else "overhead",
        [(idle.starts, idle.ends, None, cause) for cause, idle in causes.items()],
    )
    return canvas.step_timeline()


class _Canvas:
    def __init__(self, names: list[str], start: int, end: int) -> None:
        self.names, self.start, self.end = names, start, end
        self.lanes: list[Lane] = []
        self.labels: dict[str, int] = {}
        self.classes: dict[str, int] = {}
        self.thinned = 0

    def visible(self, starts: Ints, ends: Ints) -> Ints:
        return np.flatnonzero((ends > self.start) & (starts < self.end))

    def lane(self, title: str, groups: list[tuple[Ints, Ints, Ints | None, str]]) -> None:
        rows = [self.visible(starts, ends) for starts, ends, _, _ in groups]
        lengths = np.concatenate([(group[1] - group[0])[shown] for group, shown in zip(groups, rows, strict=True)])
        kept = np.zeros(len(lengths), dtype=bool)
        kept[np.argsort(-lengths, kind="stable")[:MAX_SPANS_A_LANE]] = True
        self.thinned += int((~kept).sum())
        spans = []
        masks = np.split(kept, np.cumsum([len(shown) for shown in rows])[:-1])
        for (starts, ends, name_ids, kind), shown, mask in zip(groups, rows, masks, strict=True):
            shown = shown[mask]
            left, right = np.maximum(starts[shown], self.start), np.minimum(ends[shown], self.end)
            texts = [kind] * len(shown) if name_ids is None else [self.names[i] for i in name_ids[shown].tolist()]
            for a, b, text in zip(left.tolist(), right.tolist(), texts, strict=True):
                label = self.labels.setdefault(text, len(self.labels))
                spans.append(
                    ((a - self.start) / 1e3, (b - a) / 1e3, label, self.classes.setdefault(kind, len(self.classes)))
                )
        if spans:
            self.lanes.append(Lane(title, spans))

    def step_timeline(self) -> StepTimeline:
        labels = [kernel_label(text.removeprefix(KERNEL_PREFIX), 160) for text in self.labels]
        wall_us = (self.end - self.start) / 1e3
        return StepTimeline(
            wall_us=wall_us, lanes=self.lanes, labels=labels, classes=list(self.classes), thinned=self.thinned
        )
