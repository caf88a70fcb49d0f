"""Collects what the probes see."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec

from diag.evidence import Evidence, Location, Phase, Probe, Signal, SignalKind
from diag.units import shorten

MAX_SIGNALS = 2000


class Recorder:
    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self.phase = Phase.SETUP
        self.muted = False
        self._known: dict[tuple[object, ...], Signal] = {}

    def add(self, kind: SignalKind, at: Location | None = None, text: str = "", **details: Any) -> Signal:
        """A signal with no line of the user's is put at their model."""
        at = at or Location()
        if not at.file:
            at = msgspec.structs.replace(self.evidence.model_at, library=at.library)
        signal = Signal(kind=kind, at=at, text=text, phase=details.pop("phase", self.phase), **details)
        key = (kind, at, text, signal.region, signal.phase)
        if self.muted:
            return signal
        if key in self._known:
            self._known[key].count += 1
        elif len(self._known) < MAX_SIGNALS:
            self._known[key] = signal
            self.evidence.signals.append(signal)
        return self._known.get(key, signal)

    def saw(self, *kinds: SignalKind) -> list[Signal]:
        return [signal for signal in self.evidence.signals if signal.kind in kinds]

    def note(self, text: str) -> None:
        if text not in self.evidence.notes:
            self.evidence.notes.append(text)

    def blind(self, probe: Probe, why: str) -> None:
        self.evidence.blind_probes.setdefault(probe, shorten(" ".join(why.split()), 200))

    @contextmanager
    def probing(self, probe: Probe) -> Iterator[None]:
        """Probes lean on torch's private parts. When one breaks, the run goes on and says what it missed."""
        try:
            yield
        except Exception as error:
            logging.getLogger(__name__).debug("probe failed", exc_info=True)
            self.blind(probe, f"{type(error).__name__}: {error}")
