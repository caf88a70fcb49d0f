"""A timer's handler raises wherever the script is, which is often inside diag. None of its errors may be lost."""

import gc
import signal
import time

from training import STEPS, build, step

raised = caught = 0


def time_out(*_):
    global raised
    raised += 1
    signal.signal(signal.SIGALRM, signal.SIG_IGN)  # as a handler for preemption does
    raise TimeoutError


model, optimizer = build()
for number in range(STEPS):
    signal.signal(signal.SIGALRM, time_out)
    try:
        if 8 < number < 14:  # it fires during the collection
            signal.setitimer(signal.ITIMER_REAL, 0.002)
            gc.collect()
        elif number == 30:  # it fires while the trace is saved
            signal.setitimer(signal.ITIMER_REAL, 0.005)
        step(model, optimizer)
        if 8 < number < 14 or number == 30:
            time.sleep(5)  # until the handler raises; at the end of a busy loop, its error can miss this try
    except TimeoutError:
        caught += 1
print(raised, caught)
