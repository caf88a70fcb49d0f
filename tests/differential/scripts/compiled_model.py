"""Hooks and an overridden __call__ make Dynamo read, and guard on, the way that modules are called."""

import torch
from torch._dynamo.utils import counters
from training import STEPS, build, digest, step


class Layer(torch.nn.Linear):
    def __call__(self, x):
        return super().__call__(x) + 1


model, optimizer = build()
model.append(Layer(1, 1))[0].register_forward_hook(lambda module, inputs, output: output * 2)
compiled = torch.compile(lambda x: model(x), backend=lambda graph, inputs: graph, fullgraph=True)
for _ in range(STEPS):
    step(compiled, optimizer)
    model(torch.ones(16))  # and outside compiled code too
    print(dict(counters["frames"]), counters["stats"]["unique_graphs"], len(counters["graph_break"]))
print(digest(model))
