"""For backends that need example inputs: builds a version of forward for each shape, at its first call."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from diag.errors import Unavailable
from diag.recording.backends.context import Context, Forward, like_forward, twin
from diag.recording.hooks.ranges import Range
from diag.recording.hooks.thunder_repairs import disable_kv_cache
from diag.recording.hooks.torch_internals import pytree
from diag.trace import names

Runner = Callable[..., Sequence[torch.Tensor]]
Build = Callable[[torch.nn.Module, tuple[torch.Tensor, ...]], Runner]
_CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.device)


class _Flat(torch.nn.Module):
    """One call's forward, as tensors in and tensors out. All else in the call is fixed."""

    def __init__(self, model: Any, leaves: list[Any], structure: Any) -> None:
        super().__init__()
        self.model = model
        self.training = getattr(model, "training", False)
        self._call = lambda tensors: pytree.tree_unflatten(_filled(leaves, tensors), structure)

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        args, kwargs = self._call(tensors)
        return tuple(leaf for leaf in pytree.tree_leaves(self.model(*args, **kwargs)) if isinstance(leaf, torch.Tensor))


_SLOT = object()


def _emptied(leaves: list[Any]) -> list[Any]:
    return [_SLOT if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]


def _filled(leaves: list[Any], tensors: Sequence[torch.Tensor]) -> list[Any]:
    remaining = iter(tensors)
    return [next(remaining) if leaf is _SLOT else leaf for leaf in leaves]


def replace_per_shape(context: Context, name: str, build: Build, opaque: bool = False) -> None:
    """With `opaque`, the trace marks the calls as work that the profiler cannot see into."""
    if context.workload.generates:
        raise Unavailable(
            f"{name} needs fixed shapes, but the KV cache grows during generate(). Use --task forward, or the compile "
            "backend."
        )
    built: list[Runner] = []
    label: list[Range] = []

    def for_model(model: Any) -> Forward:
        if disable_kv_cache(model):
            context.recorder.evidence.repairs.append(f"set use_cache=False, as {name} cannot return the KV cache")
        original, versions = twin(model), {}

        def forward(*args: Any, **kwargs: Any) -> Any:
            leaves, structure = pytree.tree_flatten((args, kwargs))
            tensors = tuple(leaf for leaf in leaves if isinstance(leaf, torch.Tensor))
            key = (
                torch.is_autocast_enabled(context.device.type),
                *kwargs,
                *(
                    (leaf.shape, leaf.dtype) if isinstance(leaf, torch.Tensor) else _fixed(leaf, name)
                    for leaf in leaves
                ),
            )
            if key not in versions:
                outputs, output_structure = pytree.tree_flatten(original(*args, **kwargs))
                outputs = _emptied(outputs)
                built.append(build(_Flat(original, _emptied(leaves), structure), tensors))
                versions[key] = built[-1], outputs, output_structure
            run, outputs, output_structure = versions[key]
            if label:
                with label[0]:
                    results = run(*tensors)
            else:
                results = run(*tensors)
            return pytree.tree_unflatten(_filled(outputs, results), output_structure)

        return like_forward(model, forward)

    @contextmanager
    def labels() -> Iterator[None]:
        label.append(Range(names.OPAQUE_PREFIX + name))
        try:
            yield
        finally:
            label.clear()

    context.replace_forward(for_model)
    if opaque:
        context.workload.labels.append(labels)
    context.afterwards.append(lambda: None if built else context.no_effect(name, "the step never called forward"))


def _fixed(value: Any, backend: str) -> Any:
    if not isinstance(value, _CONSTANTS):
        raise Unavailable(
            f"{backend} takes only tensors and constants, and forward was given a {type(value).__name__}."
        )
    return value


def need_inference(context: Context, name: str) -> None:
    if context.workload.trains:
        raise Unavailable(f"{name} runs inference only. Leave out --task train.")
