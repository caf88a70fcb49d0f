"""Under `diag run`, every other step goes around diag's hooks. Prints a step's time, and what the hooks add to it."""

import statistics
import sys
import time
from functools import partial
from typing import Any

import torch
from torch import nn

width = int(sys.argv[1])
torch.set_num_threads(1)
model = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))
optimizer, x = torch.optim.SGD(model.parameters(), lr=1e-6), torch.randn(64, width)
bypass = partial(nn.Module._call_impl, model), partial(torch.optim.SGD.step.__wrapped__, optimizer)


def step_us(forward: Any, update: Any) -> float:
    began_s = time.perf_counter()
    optimizer.zero_grad()
    forward(x).square().mean().backward()
    update()
    return (time.perf_counter() - began_s) * 1e6


for _ in range(100):
    step_us(model, optimizer.step)
pairs = [(step_us(*bypass), step_us(model, optimizer.step)) for _ in range(2000)]
print(statistics.median(plain for plain, _ in pairs), statistics.median(hooked - plain for plain, hooked in pairs))
