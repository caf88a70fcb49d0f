"""Everything is pickled in each step, with classes of the script's own, which cloudpickle copies whole."""

import copy
import pickle
import subprocess
import sys

import cloudpickle
import torch


class Model(torch.nn.GRU):
    def forward(self, x):
        return super().forward(x)[0]


class Optimizer(torch.optim.Optimizer):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data -= 0.1 * parameter.grad


initializers = [torch.set_num_threads, torch.set_default_dtype]  # as given to a pool of workers
torch.manual_seed(0)
model = Model(4, 4)
optimizer, saved = Optimizer(model.parameters(), {}), []
for _ in range(40):
    model(torch.ones(2, 4)).sum().backward()
    optimizer.step()
    saved.append(cloudpickle.dumps([model, optimizer]))
    print(b"diag" in pickle.dumps(model), copy.deepcopy(model)(torch.ones(1, 4)).sum().item())
print(pickle.dumps(initializers))
load = """
import pickle, sys, torch
for model, optimizer in map(pickle.loads, pickle.load(sys.stdin.buffer)):
    model(torch.ones(2, 4)).sum().backward()
    optimizer.step()
print("diag" in sys.modules)
"""
sys.stdout.flush()
subprocess.run([sys.executable, "-E", "-c", load], input=pickle.dumps(saved), check=True)  # diag cannot follow -E
