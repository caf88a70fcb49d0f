"""A timer's handler raises wherever the script is, which is often inside diag. None of its errors may be lost."""

import gc
import signal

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
        while signal.getitimer(signal.ITIMER_REAL)[0]:
            pass
    except TimeoutError:
        caught += 1
print(raised, caught)
