"""The signal comes while diag is tracing. The save is slow, so that a second one would land in it."""

import signal
import sys
import time

import torch
from training import build, step

seen = []


def on_signal(number, frame):
    seen.append(signal.Signals(number).name)
    if number == signal.SIGINT:
        raise KeyboardInterrupt


for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, on_signal)
model, optimizer = build()
for _ in range(28):
    step(model, optimizer)
try:
    print("ready", flush=True)
    while not seen:
        time.sleep(0.01)
finally:
    with open("last.pt", "wb") as file:
        time.sleep(1.5)
        torch.save(model.state_dict(), file)
    print(seen)
    sys.exit(0)
