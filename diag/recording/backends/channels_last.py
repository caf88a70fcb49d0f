"""Stores convolutions' weights and four-dimensional inputs as NHWC."""

import torch

from diag.recording.backends.context import Context
from diag.recording.instruments.tensors import tensors_in


def apply(context: Context, name: str) -> None:
    workload = context.workload
    weights = [p for module in workload.modules() for p in module.parameters() if p.ndim == 4]
    if not weights:
        context.no_effect(name, "the model has no two-dimensional convolution")
        return
    for tensor in (*weights, *(tensor for tensor in tensors_in(workload.inputs) if tensor.ndim == 4)):
        tensor.data = tensor.data.contiguous(memory_format=torch.channels_last)
