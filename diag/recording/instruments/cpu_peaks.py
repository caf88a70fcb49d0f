"""Measures how fast this CPU multiplies in each dtype, with the threads that torch is set to use."""

import timeit
from functools import partial

import torch

from diag.gpus import Peaks

_SIDES = (128, 256, 512, 1024, 2048)
_LONG_ENOUGH_S = 0.008
_REPEATS = 4


def measure_peaks() -> Peaks:
    """It draws no random number, since it may run inside the user's script."""
    with torch.no_grad():
        return {name: _flops_per_s(getattr(torch, name)) for name in ("float32", "bfloat16", "float16")}


def _flops_per_s(dtype: torch.dtype) -> float:
    best = 0.0
    for side in _SIDES:
        matrix = torch.ones(side, side, dtype=dtype, device="cpu")
        seconds = _least_s(matrix)
        best = max(best, 2 * side**3 / seconds)
        if seconds > _LONG_ENOUGH_S:
            break
    return best


def _least_s(matrix: torch.Tensor) -> float:
    product = partial(torch.mm, matrix, matrix, out=matrix.clone())
    return min(timeit.timeit(product, number=1) for _ in range(_REPEATS))
