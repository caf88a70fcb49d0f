"""The workers run a model of their own on each item."""

import os
import sys

import torch
from training import STEPS, build, digest, step


class Features(torch.utils.data.Dataset):
    def __init__(self):
        self.encoder = torch.nn.Linear(16, 16).requires_grad_(False)

    def __len__(self):
        return STEPS

    def __getitem__(self, index):
        hooks = [type(vars(kind).get("_call_impl")).__name__ for kind in (torch.nn.Module, torch.nn.Linear)]
        state = hooks, sys.getprofile(), torch.autograd._profiler_enabled(), len(os.listdir("/proc/self/task")) < 8
        return self.encoder(torch.ones(4, 16) * index / STEPS), str(state)


if __name__ == "__main__":
    model, optimizer = build()
    for batch, state in torch.utils.data.DataLoader(Features(), None, num_workers=1, multiprocessing_context="spawn"):
        print(step(model, optimizer, batch), state)
    print(digest(model))
