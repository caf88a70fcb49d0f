"""A worker is forked in each step, and so during each of diag's passes."""

import gc
import sys

import torch
from training import STEPS, build, step


class WorkerState(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        hooks = [sys.gettrace(), sys.getprofile(), gc.callbacks, vars(type(model)).get("_call_impl")]
        patched = "diag" in torch.optim.SGD.step.__code__.co_filename
        return repr([gc.isenabled(), torch.autograd._profiler_enabled(), hooks, patched, model(torch.ones(16)).shape])


model, optimizer = build()
for _ in range(STEPS):
    print(step(model, optimizer), *torch.utils.data.DataLoader(WorkerState(), num_workers=1))
