"""A compiled model with one reason to start slowly. With `fixed`, it follows diag's advice."""

import sys
import time
from typing import Any

import torch
from torch import nn
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass


class CacheablePass(CustomGraphPass):
    def __call__(self, graph: Any) -> None:
        pass

    def uuid(self) -> str:
        return "does nothing"


fault, is_fixed = sys.argv[1], "fixed" in sys.argv
blocks = 16 if fault == "repeated-block" else 3
model = nn.Sequential(*(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True) for _ in range(blocks)))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
if fault == "cache-bypassed":
    config.post_grad_custom_post_pass = CacheablePass() if is_fixed else lambda graph: None
if fault == "cache-disabled":
    config.fx_graph_cache = is_fixed
began_s = time.perf_counter()
if fault == "repeated-block" and is_fixed:
    for block in model.children():
        block.forward = torch.compile(block.forward)
else:
    model = torch.compile(model)
for step in range(40):
    x = torch.randn(4, 8 + step % 4 * (fault == "dynamic-shape"), 32)
    if fault == "dynamic-shape" and is_fixed:
        torch._dynamo.mark_dynamic(x, 1)
    model(x).sum().backward()
    optimizer.step()
    if step == 4:
        print(time.perf_counter() - began_s, flush=True)
