"""Finds a trace's steps."""

import re
from collections import Counter
from dataclasses import dataclass

import numpy as np

from diag.analysis.device_view import DeviceView
from diag.analysis.intervals import outermost
from diag.analysis.repetition import find_repetition, split_evenly
from diag.errors import DiagError, suggest
from diag.trace import names
from diag.trace.names import Kind, Role
from diag.trace.timeline import Ints

# Fewer launches than this make a pattern inside a model, not a step.
MIN_INFERRED_LAUNCHES = 5


@dataclass(frozen=True)
class StepChoice:
    """What the user said about steps."""

    whole: bool = False
    name: str | None = None
    count: int | None = None


@dataclass
class Windows:
    start: Ints
    end: Ints
    marker_start: Ints
    marker_end: Ints
    origin: str
    is_steps: bool = True
    repeats: int = 0
    note: str | None = None

    def __len__(self) -> int:
        return len(self.start)

    def take(self, rows: Ints) -> "Windows":
        columns = (self.start[rows], self.end[rows], self.marker_start[rows], self.marker_end[rows])
        return Windows(*columns, self.origin, self.is_steps, self.repeats, self.note)

    def marker_of(self, times: Ints) -> Ints:
        """The step whose host-side marker holds each instant, or -1."""
        step = np.searchsorted(self.marker_start, times, side="right") - 1
        return np.where((step >= 0) & (times <= self.marker_end[step]), step, -1)


def find_windows(view: DeviceView, choice: StepChoice) -> Windows:
    if choice.whole:
        return _whole(view, None)
    if choice.name:
        return windows_of(view, _markers_named(view, choice.name), f"'{choice.name}' ranges")
    if choice.count:
        return _from_markers(view, *split_evenly(view, choice.count), f"{choice.count} equal shares of the launches")
    steps = np.flatnonzero(view.host.having(Role.STEP) & view.in_process)
    own = view.named(steps, view.timeline.names_where(names.STEP.__eq__))
    if len(steps):
        return windows_of(view, own, "diag's ranges") if len(own) else windows_of(view, steps, "ProfilerStep markers")
    return _inferred(view)


def windows_of(view: DeviceView, markers: Ints, origin: str) -> Windows:
    starts, ends = view.host.start[markers], view.host.end[markers]
    top = outermost(starts, ends)
    return _from_markers(view, starts[top], ends[top], origin)


def _from_markers(view: DeviceView, starts: Ints, ends: Ints, origin: str) -> Windows:
    windows = Windows(starts, ends.copy(), starts, ends, origin)
    step = np.where(view.ops.launch >= 0, windows.marker_of(view.launch_start), -1)
    np.maximum.at(windows.end, step[step >= 0], view.ops.end[step >= 0])
    windows.end = np.maximum.accumulate(windows.end)
    windows.start = np.maximum(starts, np.append(starts[0], windows.end[:-1]))
    return windows


def _markers_named(view: DeviceView, wanted: str) -> Ints:
    candidates = np.flatnonzero((view.host.kind <= Kind.ANNOTATION) & view.in_process)
    numbered = re.compile(rf"^{re.escape(wanted)}[\s#_:=-]*\d+$")
    for test in (wanted.__eq__, numbered.match):
        markers = view.named(candidates, view.timeline.names_where(test))
        if len(markers):
            return markers
    ranges = view.host.name[candidates[view.host.having(Role.RANGE, Role.STEP)[candidates]]]
    known = [view.timeline.names[name] for name, _ in Counter(ranges.tolist()).most_common(12)]
    hint = suggest(wanted, known) if known else "It has no named ranges."
    raise DiagError(f"The trace has no range named '{wanted}'. {hint}")


def _inferred(view: DeviceView) -> Windows:
    found = find_repetition(view)
    advice = "Name a range with --step, or give the number of steps with --steps."
    if found is None:
        return _whole(view, f"No step markers and no repetition, so the whole trace is one window. {advice}")
    repeats = len(found.starts)
    if not found.anchored and found.length < MIN_INFERRED_LAUNCHES:
        windows = _whole(view, f"No step markers, and only a pattern too short to be a step repeats. {advice}")
    else:
        windows = _from_markers(view, found.starts, found.ends, "repetition")
        doubt = "" if found.anchored else f" A repeat may be one layer of a step. {advice}"
        windows.note = f"No step markers: {repeats} steps were inferred from repetition.{doubt}"
    windows.repeats = 0 if found.anchored else repeats
    return windows


def _whole(view: DeviceView, note: str | None) -> Windows:
    start, end = (np.array([edge], dtype=np.int64) for edge in view.extent)
    return Windows(start, end, start, end, "the whole trace", is_steps=False, note=note)
