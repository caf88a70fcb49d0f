"""What a backend is given, and how it hands back its work."""

import copy
import functools
import importlib
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from diag.errors import Unavailable
from diag.evidence import SignalKind
from diag.gpus import is_simulated
from diag.recording.backend_names import Backend, parse_backend
from diag.recording.hooks.torch_internals import drop_forward_hooks
from diag.recording.instruments.accelerator import device_name
from diag.recording.recorder import Recorder
from diag.recording.targets.workload import Workload

Forward = Callable[..., Any]
GRAPHS_WITHOUT_A_GPU = "Without a GPU, use --simulate, or `diag check` to predict CUDA-graph problems."


@dataclass
class Context:
    workload: Workload
    device: torch.device
    recorder: Recorder
    scratch: str
    peers: tuple[str, ...] = ()
    compile_arguments: dict[str, Any] = field(default_factory=dict)
    tolerance: float = 0.0  # for backends that give up precision
    failure_hint: str = ""  # added to the error if the step then fails
    afterwards: list[Callable[[], None]] = field(default_factory=list)  # run once the steps are over

    def no_effect(self, backend: str, why: str) -> None:
        self.recorder.add(SignalKind.NO_EFFECT, text=why, subject=backend)

    def replace_forward(self, build: Callable[[Any], Forward]) -> None:
        """`build` gets each module, or the bare callable, and returns what shall run in its place.

        Replacing forward, and not wrapping the module, is what makes generate() and pipelines reach the backend.
        """
        for module in self.workload.modules():
            uses_backend, forward = self.workload.uses_backend, module.forward
            built = build(module)
            module.forward = like_forward(module, _either(uses_backend, built, forward)) if uses_backend else built
        if not self.workload.modules():
            self.workload.model = build(self.workload.model)


def _either(choose_first: Callable[[], bool], first: Forward, second: Forward) -> Forward:
    return lambda *args, **kwargs: (first if choose_first() else second)(*args, **kwargs)


def twin(model: Any) -> Any:
    """A module that shares this one's weights and keeps its present forward, for tools that want a module."""
    if not isinstance(model, torch.nn.Module):
        return model
    other = copy.copy(model)
    drop_forward_hooks(other)  # the original still runs these
    return other


def like_forward(model: Any, function: Forward) -> Forward:
    """generate() reads forward's signature."""
    return functools.update_wrapper(functools.partial(function), getattr(model, "forward", model), updated=())


def need_package(module: str, backend: str, install: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise Unavailable(f"{backend} needs {module}: pip install {install}")


def need_cuda(device: torch.device, backend: str, instead: str = "") -> None:
    if device.type != "cuda":
        raise Unavailable(f"{backend} needs a CUDA device. {instead}".strip())


def _module_of(backend: Backend) -> Any:
    return importlib.import_module(f"diag.recording.backends.{backend.module}")


def require(spec: str, device: torch.device) -> None:
    for name, backend in parse_backend(spec):
        if backend.own_cuda_runtime and is_simulated(device_name(device)):
            raise Unavailable(f"{name} calls CUDA without going through torch, so it cannot run on the simulated GPU.")
        getattr(_module_of(backend), "require", lambda *_: None)(device, name)


def apply_backend(spec: str, context: Context) -> None:
    for name, backend in parse_backend(spec):
        _module_of(backend).apply(context, name)
