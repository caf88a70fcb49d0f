"""Small things that torch offers only under private names."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils import _pytree as pytree

__all__ = ["pytree"]


def is_profiling() -> bool:
    return bool(torch.autograd._profiler_enabled())


def unwrapped(model: Any) -> Any:
    """The module inside torch.compile's wrapper."""
    return getattr(model, "_orig_mod", model)


def count_forward_hooks(module: torch.nn.Module) -> int:
    return len(module._forward_hooks) + len(module._forward_pre_hooks)


def drop_forward_hooks(module: torch.nn.Module) -> None:
    module._forward_hooks, module._forward_pre_hooks = OrderedDict(), OrderedDict()


def is_convolution(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.modules.conv._ConvNd)


def compile_ahead_of_time(program: Any, package: str) -> Any:
    torch._inductor.aoti_compile_and_package(program, package_path=package)
    return torch._inductor.aoti_load_package(package)


def turn_off_graph_caches() -> None:
    """Kernels stay cached."""
    import torch._functorch.config
    import torch._inductor.config

    torch._inductor.config.fx_graph_cache = False
    torch._functorch.config.enable_autograd_cache = False


@contextmanager
def operators_unrecorded() -> Iterator[None]:
    """A running profiler then hears of no operator or range. Autograd's threads inherit that from this one."""
    was_enabled = torch.autograd.profiler._is_profiler_enabled
    torch.autograd.profiler._is_profiler_enabled = False
    torch._C._autograd._enable_record_function(False)
    try:
        yield
    finally:
        torch._C._autograd._enable_record_function(True)
        torch.autograd.profiler._is_profiler_enabled = was_enabled
