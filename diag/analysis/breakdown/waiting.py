"""Tells waiting for a late rank from transfer, by setting each collective beside the same one on other ranks."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from diag.analysis.breakdown.collectives import CollectiveCall
from diag.results import Run


def add_waiting(runs: Sequence[Run], calls: Sequence[list[CollectiveCall]]) -> None:
    """A collective ends on all ranks together, so the shortest call is the last to arrive, and is all transfer."""
    for name in {row.name for run in runs for row in run.collectives}:
        by_step: list[defaultdict[int, list[CollectiveCall]]] = [defaultdict(list) for _ in runs]
        for own, of_rank in zip(by_step, calls, strict=True):
            for call in of_rank:
                if call.name == name:
                    own[call.step].append(call)
        matching = [step for step in list(by_step[0]) if len({len(own[step]) for own in by_step}) == 1]
        matched = [[call for step in matching for call in own[step]] for own in by_step]
        # In a smaller group, the same position on another rank may be another collective.
        if not matching or any(0 < (call.group_size or 0) < len(runs) for call in matched[0]):
            continue
        times = np.array([[call.us for call in own] for own in matched])
        for run, own_calls, own_us in zip(runs, matched, times, strict=True):
            typical = np.array([call.is_typical for call in own_calls])
            row = next((row for row in run.collectives if row.name == name), None)
            if row is None or not own_us[typical].sum():
                continue
            waits, late = (own_us - times.min(axis=0))[typical], Counter[int]()
            for rank, wait_us in zip(times.argmin(axis=0)[typical].tolist(), waits.tolist(), strict=True):
                late[rank] += wait_us
            row.waiting_us = row.time_us * float(waits.sum() / own_us[typical].sum())
            if row.bus_bytes_per_s:
                row.bus_bytes_per_s *= row.time_us / max(row.time_us - row.waiting_us, 1e-3)
            rank, its_us = late.most_common(1)[0]
            row.waits_for = runs[rank].name if its_us > waits.sum() / 2 else None
