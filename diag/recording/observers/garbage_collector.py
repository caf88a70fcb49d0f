"""Times the garbage collector's automatic runs."""

import gc
import time
from bisect import bisect
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from diag.evidence import Collection

MAX_COLLECTIONS = 50_000  # in one stretch of timed steps


@contextmanager
def timing_collections(
    found: list[Collection], step_ends_s: list[float], counts_at: Callable[[float], bool]
) -> Iterator[None]:
    moments: deque[tuple[float, tuple[int, int, int]]] = deque(maxlen=2 * MAX_COLLECTIONS)
    # The collector swallows whatever a callback raises, so a Ctrl-C that Python handled inside one would be lost.
    # This one runs no Python code, and no str(), which handles signals too: it formats a property whose value is "".
    noting = map(moments.append, zip(iter(time.perf_counter, None), iter(gc.get_count, None), strict=False))
    note = property(partial(next, map({None: ""}.get, noting)))
    callback = partial("{0.note}".format, type("Clock", (), {"note": note})())
    gc.callbacks.append(callback)
    try:
        yield
    finally:
        with suppress(ValueError):
            gc.callbacks.remove(callback)
        spent_us: Counter[int] = Counter()
        in_order = iter(list(moments))
        for (began, counts), (ended, _) in zip(in_order, in_order, strict=False):
            if counts[0] > gc.get_threshold()[0] > 0 and counts_at(
                began
            ):  # or else the program asked for it, at a line
                spent_us[bisect(step_ends_s, ended)] += round((ended - began) * 1e6)
        found += [Collection(step=step, us=us) for step, us in spent_us.items()]
