"""Its ranges stay open from one of diag's traces to the next."""

import torch
from training import build, digest, step

model, optimizer = build()
for _ in range(16):
    with torch.profiler.record_function("epoch"):
        for _ in range(3):
            with torch.profiler.record_function("step"):
                step(model, optimizer)
print(digest(model))
