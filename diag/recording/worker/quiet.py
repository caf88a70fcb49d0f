"""Waits for a worker's threads to stop spinning, before the next backend takes its turn."""

import time

_QUIET_S = 0.005  # the kernel counts other threads' time in ticks of up to 4 ms
_LONGEST_SPIN_S = 0.25  # OpenMP threads spin for about 10 ms with GNU's library, and 200 ms with Intel's


def wait_until_quiet() -> bool:
    """Idle threads spin for a while, and would slow the next backend's turn. False if some never stop."""
    began = time.perf_counter()
    while time.perf_counter() - began < _LONGEST_SPIN_S:
        used = time.process_time()
        time.sleep(_QUIET_S)
        if time.process_time() - used < _QUIET_S / 5:
            return True
    return False
