"""Collects what the observers see, and keeps their faults from the program."""

import inspect
import os
import signal
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise, starmap
from types import FrameType
from typing import Any

import msgspec

from diag.evidence import Evidence, Location, Phase, Probe, Signal, SignalKind
from diag.privacy import quoted, redact
from diag.recording.locations import code_of

MAX_SIGNALS = 2000


class Recorder:
    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self.phase = Phase.SETUP
        self.muted = False
        self._known: dict[tuple[object, ...], Signal] = {}
        self._process = os.getpid()

    @property
    def is_forked(self) -> bool:
        """Whether this is a copy in a child of the program, where observers only remove themselves."""
        return os.getpid() != self._process

    def add(self, kind: SignalKind, at: Location | None = None, text: str = "", **details: Any) -> Signal:
        """A signal with no line of the user's is put at their model."""
        at, text = at or Location(), redact(text)
        if not at.file:
            at = msgspec.structs.replace(self.evidence.workload.model_at, library=at.library)
        seen = Signal(kind=kind, at=at, text=text, phase=details.pop("phase", self.phase), **details)
        key = (kind, at, text, seen.region, seen.phase)
        if self.muted:
            return seen
        if key in self._known:
            self._known[key].count += 1
        elif len(self._known) < MAX_SIGNALS:
            self._known[key] = seen
            self.evidence.compiler.signals.append(seen)
        else:
            self.warn(f"diag keeps at most {MAX_SIGNALS:,} different reports from the compiler, and left the rest out.")
        return self._known.get(key, seen)

    def saw(self, *kinds: SignalKind) -> list[Signal]:
        return [seen for seen in self.evidence.compiler.signals if seen.kind in kinds]

    def note(self, text: str) -> None:
        if text not in self.evidence.notes:
            self.evidence.notes.append(text)

    def warn(self, text: str) -> None:
        if text not in self.evidence.warnings:
            self.evidence.warnings.append(text)

    def blind(self, probe: Probe, why: str) -> None:
        self.evidence.blind_probes.setdefault(probe, quoted(" ".join(why.split()), 200))

    def on_error(self, probe: Probe) -> Callable[[Exception], None]:
        """Observers lean on torch's private parts. When one breaks, the run goes on and says what it missed."""
        if probe not in self.evidence.probes:
            self.evidence.probes.append(probe)
        return partial(self._fail, probe)

    @contextmanager
    def probing(self, probe: Probe) -> Iterator[None]:
        on_error = self.on_error(probe)
        try:
            yield
        except Exception as error:
            on_error(error)

    def _fail(self, probe: Probe, error: Exception) -> None:
        if is_from_signal_handler(error):
            raise error
        self.blind(probe, f"{type(error).__name__}: {error}")


def is_from_signal_handler(error: Exception) -> bool:
    """A handler runs wherever the program happens to be, also inside diag. What it raises is the program's own."""
    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    codes = {code_of(getattr(handler, "func", handler)) for handler in handlers if callable(handler)}
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(frame.f_code in codes for frame in frames) or any(starmap(_was_called_as_handler, pairwise(frames)))


def _was_called_as_handler(interrupted: FrameType, frame: FrameType) -> bool:
    """With a number and the interrupted frame. A handler often uninstalls itself before it raises."""
    names, rest, _, values = inspect.getargvalues(frame)
    extra = values.get(rest) if rest else None
    arguments = [*map(values.get, names), *(extra if isinstance(extra, tuple) else ())]
    return any(isinstance(number, int) and given is interrupted for number, given in pairwise(arguments))
