"""Warm-up and timing rounds, inside a worker."""

import statistics
import time

from diag.recording.instruments.accelerator import is_asynchronous
from diag.recording.worker.loop import Loop

ROUND_S = 0.04  # short, so that backends take turns faster than the machine drifts
DISCARD_S = 0.012  # caches are cold after a turn
STEADY_WITHIN = 0.03
MIN_WARM_UP_S = 0.5
MAX_WARM_UP_S = 4.0
LONG_STEP_S = 1.0
_QUIET_S = 0.005  # the kernel counts other threads' time in ticks of up to 4 ms
_LONGEST_SPIN_S = 0.25  # OpenMP threads spin for about 10 ms with GNU's library, and 200 ms with Intel's


def warm_up(loop: Loop) -> tuple[float, bool]:
    """Runs until the steps stop getting faster. Returns seconds per step, and whether they did stop."""
    began, steps = time.perf_counter(), loop.cycle
    times: list[float] = []
    while True:
        times.append(loop.run(steps) / steps)
        steps = steps_per_round(loop, times[-1])
        spent, block = time.perf_counter() - began, 1 if times[-1] * loop.cycle > LONG_STEP_S else 3
        if len(times) < 2 * block:
            continue
        latest, earlier = statistics.median(times[-block:]), statistics.median(times[-2 * block : -block])
        steady = latest > earlier * (1 - STEADY_WITHIN)
        if (steady and spent > MIN_WARM_UP_S) or (spent > MAX_WARM_UP_S and len(times) >= 3 * block):
            return latest, steady


def steps_per_round(loop: Loop, step_s: float) -> int:
    # On a GPU the sync at a round's end costs one step's latency, which enough steps dilute.
    at_least = 10 if is_asynchronous(loop.device) and step_s < 0.05 else 1
    return loop.whole_cycles(max(ROUND_S / max(step_s, 1e-7), at_least))


def steps_to_discard(step_s: float) -> int:
    """A long step hides what a turn disturbs."""
    return 0 if step_s > LONG_STEP_S else int(DISCARD_S / max(step_s, 1e-7)) + 1


def timed_round(loop: Loop, step_s: float) -> tuple[float, int]:
    """Microseconds per step, and how many steps ran, the discarded ones included."""
    discarded = steps_to_discard(step_s)
    loop.run(discarded)
    steps = steps_per_round(loop, step_s)
    return loop.run(steps) / steps * 1e6, steps + discarded


def wait_until_quiet() -> bool:
    """Idle threads spin for a while, and would slow the next backend's turn. False if some never stop."""
    began = time.perf_counter()
    while time.perf_counter() - began < _LONGEST_SPIN_S:
        used = time.process_time()
        time.sleep(_QUIET_S)
        if time.process_time() - used < _QUIET_S / 5:
            return True
    return False
