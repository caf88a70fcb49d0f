"""The workload's peak memory, with nothing of diag's in it, and what its parameters and optimizers hold."""

import ctypes
import gc
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from diag import machine
from diag.recording.hooks.torch_internals import instances_of
from diag.recording.instruments.accelerator import allocator_statistics, is_asynchronous
from diag.recording.instruments.tensors import tensors_in
from diag.results import Memory


def reset_peak_memory(*devices: torch.device) -> None:
    for device in devices:
        if reset := getattr(torch.get_device_module(device.type), "reset_peak_memory_stats", None):
            with suppress(RuntimeError):  # a pluggable allocator may keep no statistics
                reset(device)
    if not is_asynchronous(devices[0]):
        with suppress(OSError):  # only Linux can do this
            Path("/proc/self/clear_refs").write_text("5")


def release_free_memory() -> None:
    """glibc keeps what compiling and the output check have freed, where it would count as the workload's."""
    gc.collect()
    trim_heap()


def trim_heap() -> None:
    with suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def peak_memory(devices: list[torch.device]) -> int | None:
    """What torch allocated on the fullest accelerator, where its allocator counts. On a CPU, the resident peak."""
    if not is_asynchronous(devices[0]):
        return _resident_peak()
    peaks = {device: allocator_statistics(device).get("allocated_bytes.all.peak", 0) for device in devices}
    return max((peak + _free_in_graph_pools(device) for device, peak in peaks.items() if peak), default=None)


def _resident_peak() -> int:
    with suppress(OSError):  # getrusage starts from the parent's peak, and cannot be reset
        if found := re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return int(found[1]) * 1024
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _free_in_graph_pools(device: torch.device) -> int:
    """A replay allocates nothing, and yet a graph's pool is needed whole, and serves nothing else."""
    has_snapshot = device.type == "cuda" and torch.cuda.get_allocator_backend() == "native"
    segments = torch.cuda.memory_snapshot() if has_snapshot else []
    pooled = [s for s in segments if s["device"] == device.index and any(s.get("segment_pool_id", ()))]
    return sum(segment["total_size"] - segment["allocated_size"] for segment in pooled)


def count_memory(modules: list[torch.nn.Module], device: torch.device) -> Memory:
    optimizers = instances_of(torch.optim.Optimizer)
    optimized = [p for each in optimizers for group in getattr(each, "param_groups", ()) for p in group["params"]]
    parameters = [*optimized, *(p for module in modules for p in module.parameters())]
    states = [list(state.values()) for each in optimizers for state in getattr(each, "state", {}).values()]
    # Gradients may have been set to None just now. A parameter that an optimizer holds gets one in each step.
    with_gradients = [p for p in optimized if p.requires_grad] + [p for p in parameters if p.grad is not None]
    is_cuda, in_host = device.type == "cuda", None if is_asynchronous(device) else machine.total_memory()
    return Memory(
        parameters_bytes=_bytes_on(device, parameters),
        gradients_bytes=_bytes_on(device, with_gradients),
        optimizer_bytes=_bytes_on(device, tensors_in(states)),
        capacity_bytes=torch.cuda.get_device_properties(device).total_memory if is_cuda else in_host,
    )


def _bytes_on(device: torch.device, tensors: Iterable[torch.Tensor]) -> int:
    distinct = {id(tensor): tensor for tensor in tensors if not torch.nn.parameter.is_lazy(tensor)}
    local = (getattr(tensor, "_local_tensor", tensor) for tensor in distinct.values())  # a DTensor's own shard
    return sum(_stored_bytes(tensor) for tensor in local if tensor.device.type == device.type)


def _stored_bytes(tensor: torch.Tensor) -> int:
    if flatten := getattr(tensor, "__tensor_flatten__", None):  # a quantised weight reports the dtype it stands for
        return sum(_stored_bytes(getattr(tensor, name)) for name in flatten()[0])
    return tensor.numel() * tensor.element_size()
