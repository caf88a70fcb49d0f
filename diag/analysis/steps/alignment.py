"""Matches one step's operators with another's, where the two need not call quite the same ones."""

import numpy as np

from diag.trace.timeline import Ints

# How many neighbours, before and after, must agree. The widest context is tried first.
_CONTEXTS = ((8, 8), (0, 8), (8, 0), (2, 2), (0, 2), (2, 0), (1, 1), (0, 1), (1, 0))
_HASH_BASE = 1_000_003


def align(tokens: Ints, reference: Ints) -> Ints:
    """For each token, the position of its counterpart in the reference, or -1. A loop may run more often in either."""
    if np.array_equal(tokens, reference):
        return np.arange(len(tokens))
    matches = np.full(len(tokens), -1)
    for before, after in _CONTEXTS if len(reference) else ():
        found = _counterparts(_hashed(tokens, before, after), _hashed(reference, before, after))
        matches = np.where(matches < 0, found, matches)
    return matches


def _hashed(tokens: Ints, before: int, after: int) -> Ints:
    padded, hashes = np.pad(tokens + 1, (before, after)), np.zeros(len(tokens), dtype=np.int64)
    for offset in range(before + after + 1):
        hashes = hashes * _HASH_BASE + padded[offset : offset + len(tokens)]
    return hashes


def _counterparts(keys: Ints, reference: Ints) -> Ints:
    """The occurrences of a key are spread evenly over those in the reference, so the nth of twelve gets the nth."""
    own_order, order = np.argsort(keys, kind="stable"), np.argsort(reference, kind="stable")
    own_first, own_past = (np.searchsorted(keys[own_order], keys, side=side) for side in ("left", "right"))
    first, past = (np.searchsorted(reference[order], keys, side=side) for side in ("left", "right"))
    occurrence = np.argsort(own_order) - own_first
    chosen = first + occurrence * (past - first) // (own_past - own_first)
    return np.where(past > first, np.append(order, -1)[chosen], -1)
