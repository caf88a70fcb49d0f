"""The model is traced, scripted and exported while diag is watching it. The fused layer refuses any hook."""

import warnings

import torch

warnings.simplefilter("ignore")
torch.manual_seed(0)
model, x = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.randn(2, 3, 8)
with torch.no_grad():
    for number in range(40):
        print(model(x).numpy().tobytes().hex())
        if number in (2, 12):
            print(torch.jit.script(model)(x).sum(), torch.jit.trace(model, x, check_trace=False).code)
            print(len(torch.export.export(model, (x,)).graph.nodes))
