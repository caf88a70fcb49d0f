"""Manual CUDA-graph capture, with static inputs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch

from diag.recording.backends.context import GRAPHS_WITHOUT_A_GPU, Context, need_cuda
from diag.recording.backends.fixed_shapes import Runner, replace_per_shape

_WARM_UP_CALLS = 3  # libraries allocate workspaces on their first calls, which capture forbids


def require(device: torch.device, name: str) -> None:
    need_cuda(device, name, GRAPHS_WITHOUT_A_GPU)


def apply(context: Context, name: str) -> None:
    replace_per_shape(context, name, partial(_capture, context.device))


@contextmanager
def _casting_afresh() -> Iterator[None]:
    """Autocast keeps each weight's cast until its block ends. A graph that read such a cast would read freed memory."""
    was_caching = torch.is_autocast_cache_enabled()
    torch.clear_autocast_cache()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_caching)


@_casting_afresh()
def _capture(device: torch.device, module: torch.nn.Module, examples: tuple[torch.Tensor, ...]) -> Runner:
    static = tuple(tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad) for tensor in examples)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*static, *module.parameters())):
        return torch.cuda.make_graphed_callables(module, static, allow_unused_input=True)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(_WARM_UP_CALLS):
            module(*static)
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = module(*static)

    def replay(*tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        for target, tensor in zip(static, tensors, strict=True):
            target.detach().copy_(tensor)
        graph.replay()
        return outputs

    return replay
