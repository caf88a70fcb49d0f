import torch
from training import STEPS, build, digest

model, optimizer = build()
model[0].weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
for _ in range(STEPS):
    model(torch.randn(4, 16)).square().mean().backward()
    optimizer.zero_grad()
print(digest(model), torch.autograd._profiler_enabled())
