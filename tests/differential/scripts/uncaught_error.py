import traceback

import torch
from training import STEPS, build, step

model, optimizer = build()
for _ in range(STEPS):
    step(model, optimizer)
    for fails in (lambda: model(torch.ones(3)), lambda: torch.utils.data.DataLoader([], 0), lambda: optimizer.step(1)):
        try:
            fails()
        except (RuntimeError, ValueError, TypeError):
            traceback.print_exc()
model(torch.ones(3))
