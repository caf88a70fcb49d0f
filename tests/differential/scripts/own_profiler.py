import os

os.environ["KINETO_LOG_LEVEL"] = "6"  # its log has the time of day in it

import torch
from training import build, digest, step

model, optimizer = build()
for _ in range(28):
    step(model, optimizer)
with torch.profiler.profile() as profiler:
    for _ in range(3):
        step(model, optimizer)
print(sorted((row.key, row.count) for row in profiler.key_averages()), digest(model))
