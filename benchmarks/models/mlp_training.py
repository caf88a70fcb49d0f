"""The workload behind the real trace mlptrain_5080_memory, from its description: a script for `diag run`."""

from itertools import pairwise

import torch
from torch import nn

WIDTHS, BATCH, BATCHES, STEPS = (4096, 2048, 1024, 512, 256), 640, 11, 40

torch.set_float32_matmul_precision("high")
layers = [layer for sizes in pairwise(WIDTHS) for layer in (nn.Linear(*sizes), nn.ReLU(), nn.Dropout())]
model = nn.Sequential(*layers[:-2]).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
data = [
    (torch.randn(BATCH, WIDTHS[0], device="cuda"), torch.randn(BATCH, WIDTHS[-1], device="cuda"))
    for _ in range(BATCHES)
]
for step in range(STEPS):
    inputs, targets = data[step % BATCHES]
    optimizer.zero_grad()
    outputs = model(inputs)
    loss = nn.functional.mse_loss(outputs, targets)
    loss.backward()
    optimizer.step()
