"""The user's own backend: `file.py:function`, or an entry point."""

import inspect
from pathlib import Path
from typing import Any

import torch

from diag.errors import Unavailable
from diag.evidence import Probe
from diag.gpus import is_simulated
from diag.recording.backend_names import entry_points
from diag.recording.backends.context import Context
from diag.recording.hooks.torch_internals import count_forward_hooks
from diag.recording.targets.file import import_file


def apply(context: Context, name: str) -> None:
    workload = context.workload
    try:
        function = _find(name)
        before = _state(context)
        takes_inputs = len(inspect.signature(function).parameters) > 1
        result = function(workload.model, *workload.inputs[:takes_inputs])
    except ImportError as error:
        raise Unavailable(f"{name} needs a package that is missing: {error}") from None
    if result is not None and not callable(result):
        raise Unavailable(
            f"{name} returned a {type(result).__name__}. Return a callable, or change the model in place."
        )
    if result is not None and result is not workload.model:
        workload.model = result
    elif _state(context) == before and is_simulated(context.recorder.evidence.device):
        context.recorder.blind(
            Probe.BACKEND_EFFECT,
            "the backend may have changed only tensor values, which a simulated GPU does not compute",
        )
    elif _state(context) == before:
        context.no_effect(name, "it returned the same model, with the same modules, weights and settings")
    context.tolerance = max(context.tolerance, getattr(function, "tolerance", 0.0))


def _find(name: str) -> Any:
    file, _, function = name.rpartition(":")
    if not file.endswith(".py"):
        return entry_points()[name].load()
    found = getattr(import_file(Path(file)), function, None)
    if not callable(found):
        raise Unavailable(f"{file} has no function {function}.")
    return found


def _state(context: Context) -> object:
    parts = [part for module in context.workload.modules() for part in module.modules()]
    attributes = [{key: id(value) for key, value in vars(part).items()} for part in parts]
    hooks = [count_forward_hooks(part) for part in parts]
    weights = [(id(p), type(p), p.dtype, p.stride()) for part in parts for p in part.parameters(recurse=False)]
    settings = torch.get_num_threads(), torch.backends.cudnn.benchmark, torch.is_grad_enabled()
    return [type(part) for part in parts], attributes, hooks, weights, settings, context.workload.fingerprint()
