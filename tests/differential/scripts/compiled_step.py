import torch
from torch._dynamo.utils import counters
from training import STEPS, build, digest

torch._logging.set_logs(all=50)
model, optimizer = build()


@torch.compile(backend="aot_eager")
def train(batch):
    with torch.autocast("cpu", enabled=False):
        model(batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


for _ in range(STEPS):
    train(torch.randn(4, 16))
    print(dict(counters["frames"]), counters["stats"]["unique_graphs"], sum(counters["graph_break"].values()))
print(digest(model))
