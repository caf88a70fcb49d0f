import os
import random

import numpy as np
import torch
from training import STEPS, build, step

random.seed(0), np.random.seed(0)
model, optimizer = build()
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 7)
log = open("never-closed.log", "w")  # noqa: SIM115
for number in range(STEPS):
    print(step(model, optimizer), random.random(), np.random.rand(), file=log)
    schedule.step()
    torch.save([model.state_dict(), optimizer.state_dict()], "partial.pt")
    os.replace("partial.pt", f"step-{number}.pt")
