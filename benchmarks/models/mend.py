"""Backends that really apply a fix, so that it takes turns with the unchanged model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def without_breaks(model: nn.Module) -> None:
    for module in model.modules():
        if hasattr(module, "mended"):
            module.mended = True


def without_guards(model: nn.Module, inputs: Tensor) -> Callable[[Tensor], Any]:
    """The bound that the `guards` prediction gives. It is unsafe in a real job, so diag never advises it."""
    forward = model.forward
    model.forward = torch.compile(lambda x: forward(x))  # Dynamo skips the frames of torch's own modules
    with torch.no_grad():
        model(inputs)
    torch.compiler.set_stance(skip_guard_eval_unsafe=True)
    return model
