"""The optimizers that end steps, in order. One that is made for a new fold or seed takes an earlier one's place."""

from dataclasses import dataclass
from typing import Any

MAX_OPTIMIZERS = 64


@dataclass
class _Place:
    kind: type
    address: int
    stepped_at: int


class Optimizers:
    def __init__(self) -> None:
        self._places: list[_Place] = []
        self._made_at: dict[int, int] = {}  # of those that have not stepped yet
        self._steps = 0

    def on_new(self, optimizer: Any) -> None:
        if len(self._made_at) >= MAX_OPTIMIZERS:
            del self._made_at[next(iter(self._made_at))]
        self._made_at[id(optimizer)] = self._steps

    def on_step(self, optimizer: Any) -> int:
        """Its number, from 1. A new one follows the first of its class that has not stepped since it was made."""
        self._steps += 1
        made_at, places = self._made_at.pop(id(optimizer), None), self._places
        for number, place in enumerate(places, 1):
            is_own = place.address == id(optimizer) if made_at is None else place.stepped_at <= made_at
            if is_own and place.kind is type(optimizer):
                place.address, place.stepped_at = id(optimizer), self._steps
                return number
        places[MAX_OPTIMIZERS - 1 :] = [_Place(type(optimizer), id(optimizer), self._steps)]
        return len(places)
