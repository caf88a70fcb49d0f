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

from diag.recording.instruments.accelerator import is_asynchronous
from diag.recording.instruments.tensors import tensors_in
from diag.recording.probes.probe_set import Probes
from diag.results import Memory

_IMPORTERS_OF_DYNAMO = ("transformers", "diffusers", "torchvision", "timm", "thunder", "torchao", "lightning")


def reset_peak_memory(*devices: torch.device) -> None:
    for device in devices:
        if reset := getattr(torch.get_device_module(device.type), "reset_peak_memory_stats", None):
            reset(device)
    if not is_asynchronous(devices[0]):
        with suppress(OSError):  # only Linux can do this
            Path("/proc/self/clear_refs").write_text("5")


def release_free_memory() -> None:
    """glibc keeps what compiling and the output check have freed, where it would count as the workload's."""
    gc.collect()
    with suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def peak_memory(devices: list[torch.device], probes: Probes) -> int | None:
    """What torch allocated on the fullest accelerator. On a CPU, the resident peak less diag's own imports."""
    if is_asynchronous(devices[0]):
        module = torch.get_device_module(devices[0].type)
        if not hasattr(module, "max_memory_allocated"):
            return None
        return max(int(module.max_memory_allocated(device)) + _free_in_graph_pools(device) for device in devices)
    return _resident_peak() - (0 if probes.wrappers.wrappers or _would_import_dynamo() else probes.imported_bytes)


def _resident_peak() -> int:
    with suppress(OSError):  # getrusage starts from the parent's peak, and cannot be reset
        if found := re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return int(found[1]) * 1024
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _would_import_dynamo() -> bool:
    """diag's probes import it, which takes over 100 MB. Optimizers and these libraries do so themselves."""
    return any(name in sys.modules for name in _IMPORTERS_OF_DYNAMO) or bool(_optimizers())


def _optimizers() -> list[torch.optim.Optimizer]:
    return [each for each in gc.get_objects() if issubclass(type(each), torch.optim.Optimizer)]


def _free_in_graph_pools(device: torch.device) -> int:
    """A replay allocates nothing, and yet a graph's pool is needed whole, and serves nothing else."""
    segments = torch.cuda.memory_snapshot() if device.type == "cuda" else []
    pooled = [s for s in segments if s["device"] == device.index and any(s.get("segment_pool_id", ()))]
    return sum(segment["total_size"] - segment["allocated_size"] for segment in pooled)


def count_memory(modules: list[torch.nn.Module], device: torch.device) -> Memory:
    optimizers = _optimizers()
    optimized = [p for each in optimizers for group in getattr(each, "param_groups", ()) for p in group["params"]]
    parameters = [*optimized, *(p for module in modules for p in module.parameters())]
    states = [list(state.values()) for each in optimizers for state in getattr(each, "state", {}).values()]
    # Gradients may have been set to None just now. A parameter that an optimizer holds gets one in each step.
    with_gradients = [p for p in optimized if p.requires_grad] + [p for p in parameters if p.grad is not None]
    is_cuda, in_host = device.type == "cuda", None if is_asynchronous(device) else psutil.virtual_memory().total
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
