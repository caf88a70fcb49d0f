"""torchao's weight-only quantisation. It works in place, which is safe because each backend has its own process."""

from typing import Any

import torch

from diag.errors import Unavailable
from diag.recording.backends.context import Context, need_package

# The config's name, and the relative output error that so few bits explain.
_SCHEMES = {
    "int8": ("Int8WeightOnlyConfig", 0.1),
    "int4": ("Int4WeightOnlyConfig", 0.4),
    "fp8": ("Float8WeightOnlyConfig", 0.2),
}


def require(device: torch.device, name: str) -> None:
    need_package("torchao", name, "torchao")
    if name == "int4" and device.type != "cuda":
        raise Unavailable("torchao's int4 kernels need a CUDA device, and bfloat16. On a CPU, use int8 or fp8.")


def _only_quantising(config: Any) -> Any:
    """By default torchao also turns on TF32 and several of Inductor's tunings, which the baseline would lack."""
    if hasattr(config, "set_inductor_config"):
        config.set_inductor_config = False
    return config


def apply(context: Context, name: str) -> None:
    from torchao import quantization

    if context.workload.trains:
        raise Unavailable(f"{name} weights cannot be trained. Leave out --task train.")
    config, tolerance = _SCHEMES[name]
    modules = context.workload.modules()
    try:
        for module in modules:
            quantization.quantize_(module, _only_quantising(getattr(quantization, config)()))
    except ImportError as error:
        raise Unavailable(f"torchao needs another package for {name}. Install the one named here: {error}") from None
    weights = [weight for module in modules for weight in module.parameters()]
    changed = sum(weight.numel() for weight in weights if type(weight) is not torch.nn.Parameter)
    if not changed:
        context.no_effect(name, "no weight was quantised (torchao changes only nn.Linear layers of suitable sizes)")
        return
    context.tolerance = max(context.tolerance, tolerance)
    context.recorder.note(
        f"torchao quantised {changed / sum(weight.numel() for weight in weights):.0%} of the weights."
    )
