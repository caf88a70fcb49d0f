"""What the other scripts share: a seeded model, and a digest of its weights."""

import hashlib

import torch

STEPS = 40  # past all of diag's passes


def build_model():
    torch.manual_seed(0)
    layers = torch.nn.Linear(16, 16), torch.nn.Dropout(0.2), torch.nn.Tanh(), torch.nn.Linear(16, 1)
    return torch.nn.Sequential(*layers)


def build():
    model = build_model()
    return model, torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)


def step(model, optimizer, batch=None):
    loss = model(torch.randn(4, 16) if batch is None else batch).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def digest(model):
    return hashlib.sha256(b"".join(value.numpy().tobytes() for value in model.state_dict().values())).hexdigest()
