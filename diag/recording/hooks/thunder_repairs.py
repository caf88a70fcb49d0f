"""Makes Thunder work on releases of torch and transformers that it does not know. Repairs apply only if needed."""

import importlib.util
import sys
from contextlib import ExitStack
from typing import Any

import torch

from diag.recording.hooks.patching import replace

_NAMED_TENSOR_METHODS = ("align_as", "align_to", "has_names", "refine_names", "rename")


def import_thunder(repairs: list[str]) -> Any:
    if "thunder" in sys.modules:
        return sys.modules["thunder"]
    import torch._dynamo  # first, so that it never sees the stand-ins

    with ExitStack() as stack:
        missing = [name for name in _NAMED_TENSOR_METHODS if not hasattr(torch.Tensor, name)]
        for name in missing:
            replace(stack, torch.Tensor, name, _removed_method(name))
        if missing:
            repairs.append(f"added Tensor.{', '.join(missing)} while importing Thunder")
        if not hasattr(torch.autograd.Function.apply, "__func__"):
            own = next(vars(base)["apply"] for base in torch.autograd.Function.__mro__ if "apply" in vars(base))
            as_method = classmethod(lambda cls, *args, **kwargs: own.__get__(None, cls)(*args, **kwargs))
            replace(stack, torch.autograd.Function, "apply", as_method)
            repairs.append("made autograd.Function.apply a classmethod while importing Thunder")
        import thunder
    return thunder


def _removed_method(name: str) -> Any:
    def method(*args: object, **kwargs: object) -> None:
        raise NotImplementedError(f"torch no longer has Tensor.{name}")

    method.__name__ = name
    return method


def repair_for_jit(module: Any, generates: bool, repairs: list[str]) -> None:
    capturing = sys.modules.get("transformers.utils.output_capturing")
    if capturing and hasattr(capturing, "is_torchdynamo_compiling"):
        capturing.is_torchdynamo_compiling = torch.compiler.is_dynamo_compiling  # type: ignore[attr-defined]
        repairs.append("made transformers' output capturing ask Dynamo, and not Thunder, whether it is compiling")
    if not generates and disable_kv_cache(module):
        repairs.append("set use_cache=False, as Thunder cannot build the KV cache (the baseline still builds it)")


def repair_for_fx(repairs: list[str]) -> None:
    if getattr(torch._dynamo.config, "use_lazy_graph_module", False):
        torch._dynamo.config.use_lazy_graph_module = False
        repairs.append("turned off Dynamo's lazy graph modules")


def repair_fast_path(module: Any, repairs: list[str]) -> None:
    fused = (torch.nn.TransformerEncoderLayer, torch.nn.MultiheadAttention)
    if any(isinstance(part, fused) and not part.training for part in _submodules(module)):
        torch.backends.mha.set_fastpath_enabled(False)
        repairs.append("turned off torch's fused attention layer, which Thunder lacks (the baseline keeps it)")


def disable_kv_cache(module: Any) -> bool:
    configs = [
        part.config for part in _submodules(module) if getattr(getattr(part, "config", None), "use_cache", False)
    ]
    for config in configs:
        config.use_cache = False
    return bool(configs)


def _submodules(module: Any) -> list[Any]:
    return list(module.modules()) if isinstance(module, torch.nn.Module) else []


def mend_nvfuser(thunder: Any, repairs: list[str]) -> str | None:
    """Says why Thunder runs without nvFuser, if it does. Only Thunder knows whether it took the installed one."""
    executor = thunder.extend.get_executor("nvfuser")
    if executor is None:
        return "It found no nvFuser that it can use."
    if "nvfuser" in sys.modules or importlib.util.find_spec("nvfuser"):
        return None
    # From 0.2.36 nvFuser has only this module, and Thunder 0.2.6 imports the old one at its first fusion.
    direct = sys.modules.get("nvfuser_direct")
    if direct and hasattr(direct, "compute_tensor_descriptor"):
        sys.modules["nvfuser"] = direct
        repairs.append("let Thunder import nvfuser_direct as nvfuser")
        return None
    thunder.extend.remove_default_executor(executor)
    return "The installed nvFuser lacks the `nvfuser` module, which this Thunder needs."
