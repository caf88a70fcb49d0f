"""Runs some steps for each line that it reads. It prints their mean time, or its other threads' CPU time per step."""

import sys
import time

import torch
from torch import nn

width, steps, clock = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
torch.set_num_threads(1)
model = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))
optimizer, x = torch.optim.SGD(model.parameters(), lr=1e-6), torch.randn(64, width)


def now_s() -> float:
    return time.perf_counter() if clock == "wall" else time.process_time() - time.thread_time()


for _ in sys.stdin:
    began_s = now_s()
    for _step in range(steps):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    print((now_s() - began_s) / steps * 1e6, flush=True)
