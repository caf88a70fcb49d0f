"""Measures what this CPU can do, with the threads that torch is set to use."""

import time
from collections.abc import Callable

import torch

from diag.gpus import BANDWIDTH, Peaks

_SIDES = (128, 256, 512, 1024, 2048)
_LONG_ENOUGH_S = 0.008
_COPIED_ELEMENTS = 2**24  # 64 MB, which is past most caches
_REPEATS = 4


def measure_peaks() -> Peaks:
    """It draws no random number, since it may run inside the user's script."""
    with torch.no_grad():
        peaks = {name: _flops_per_s(getattr(torch, name)) for name in ("float64", "float32", "bfloat16", "float16")}
        source = torch.ones(_COPIED_ELEMENTS, dtype=torch.float32, device="cpu")
        target = source.clone()
        return peaks | {BANDWIDTH: 2 * source.nbytes / _least_s(torch.add, source, 1, out=target)}


def _flops_per_s(dtype: torch.dtype) -> float:
    best = 0.0
    for side in _SIDES:
        matrix = torch.ones(side, side, dtype=dtype, device="cpu")
        seconds = _least_s(torch.mm, matrix, matrix, out=matrix.clone())
        best = max(best, 2 * side**3 / seconds)
        if seconds > _LONG_ENOUGH_S:
            break
    return best


def _least_s(work: Callable[..., object], *args: object, out: torch.Tensor) -> float:
    times = []
    for _ in range(_REPEATS):
        began = time.perf_counter()
        work(*args, out=out)
        times.append(time.perf_counter() - began)
    return min(times)
