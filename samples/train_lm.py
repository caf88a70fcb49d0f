"""Trains a one-layer language model on a GPU. Give it to `diag run`, and apply diag's advice with the flags."""

import argparse

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--tf32", action="store_true")
parser.add_argument("--autocast", action="store_true")
parser.add_argument("--vocabulary", type=int, default=50257)
options = parser.parse_args()

torch.manual_seed(0)
torch.set_float32_matmul_precision("high" if options.tf32 else "highest")
model = nn.Sequential(
    nn.Embedding(options.vocabulary, 768),
    nn.TransformerEncoderLayer(768, 12, 3072, dropout=0.0, batch_first=True),
    nn.Linear(768, options.vocabulary, bias=False),
).cuda()
optimizer = torch.optim.AdamW(model.parameters(), fused=True)

for _ in range(40):
    tokens = torch.randint(options.vocabulary, (8, 512), device="cuda")
    with torch.autocast("cuda", torch.bfloat16, enabled=options.autocast):
        loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    last_loss = loss.item()
print(f"final loss {last_loss:.3f}")
