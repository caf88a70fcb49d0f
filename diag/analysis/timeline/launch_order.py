"""A device's units of work in the order in which the host asked for them: kernels, or on a CPU computing operators."""

from dataclasses import dataclass

import numpy as np

from diag.analysis.timeline.device_view import DeviceView
from diag.trace.names import OpKind, Role
from diag.trace.timeline import Ints


@dataclass(frozen=True)
class Work:
    asked_at: Ints
    event: Ints  # the launch call, or the operator itself
    name: Ints
    length: Ints
    stream: Ints  # on a CPU, the thread

    @classmethod
    def of(cls, view: DeviceView) -> "Work":
        host = view.host
        if not view.is_asynchronous:
            events = view.outermost(view.events(Role.COMPUTE))
            return cls(
                host.start[events], events, host.name[events], (host.end - host.start)[events], host.thread[events]
            )
        order, asked_at = view.by_launch
        kept = (view.ops.launch[order] >= 0) & (view.ops.kind[order] != OpKind.MEMORY)
        ops = view.ops.take(order[kept])
        return cls(asked_at[kept], ops.launch, ops.name, ops.end - ops.start, ops.stream)

    def __len__(self) -> int:
        return len(self.event)

    def take(self, rows: np.ndarray) -> "Work":
        return Work(**{column: values[rows] for column, values in vars(self).items()})

    def count_between(self, starts: Ints, ends: Ints) -> Ints:
        return np.searchsorted(self.asked_at, ends, side="right") - np.searchsorted(self.asked_at, starts)


def count_starting(view: DeviceView, events: Ints, starts: Ints, ends: Ints) -> Ints:
    """How many of the host events begin between each start and end."""
    times = view.host.start[events]
    return np.searchsorted(times, ends, side="right") - np.searchsorted(times, starts)


def histograms(row: Ints, tokens: Ints, n_rows: int) -> Ints:
    """For each row, how often it holds each distinct token. Tokens of row -1 are left out."""
    distinct, column = np.unique(tokens[row >= 0], return_inverse=True)
    cells = np.bincount(row[row >= 0] * len(distinct) + column, minlength=n_rows * len(distinct))
    return cells.reshape(n_rows, len(distinct))


def similarity(counts: Ints, reference: Ints) -> np.ndarray:
    """The share of tokens that each row has in common with the reference: 1 for the same, 0 for nothing."""
    return np.minimum(counts, reference).sum(axis=-1) / np.maximum(np.maximum(counts, reference).sum(axis=-1), 1)
