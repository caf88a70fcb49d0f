import atexit
import sys

atexit.register(print, "registered before torch")

import torch  # noqa: E402
from training import build, step  # noqa: E402

model, optimizer = build()
atexit.register(lambda: torch.save(model.state_dict(), "at-exit.pt"))
try:
    for _ in range(29):  # it ends under the profiler
        step(model, optimizer)
    sys.exit(7)
finally:
    print("finally")
