"""The thread that diag is tracing ends, and another goes on with the steps."""

import threading

from training import build, digest, step

model, optimizer = build()
thread = threading.Thread(target=lambda: [step(model, optimizer) for _ in range(28)])
thread.start()
thread.join()
for _ in range(12):
    step(model, optimizer)
print(digest(model))
