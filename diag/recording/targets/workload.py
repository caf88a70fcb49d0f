"""A model, its inputs and its step."""

import random
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from diag.errors import DiagError
from diag.evidence import Location
from diag.recording.instruments.tensors import leaves, tensors_in

Step = Callable[[Any, Any], Any]
Label = Callable[[], AbstractContextManager[Any]]
_LEARNING_RATE = 1e-5  # thousands of steps on one batch must not drive the weights to infinity


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def call_model(model: Any, inputs: Any) -> Any:
    if isinstance(inputs, (tuple, list)):
        return model(*inputs)
    return model(**inputs) if isinstance(inputs, Mapping) else model(inputs)


@dataclass
class Workload:
    model: Any
    inputs: list[Any]
    step: Step = call_model
    grad_mode: Label = nullcontext
    parts: list[torch.nn.Module] = field(default_factory=list)  # what a backend acts on, where not the model itself
    at: Location = Location()
    device: torch.device | None = None  # where the target put itself, if that is not where diag would have
    uses_backend: Callable[[], bool] | None = None  # asked before each forward call; None for all of them
    trains: bool = False
    generates: bool = False
    work_per_step: dict[str, float] = field(default_factory=dict)
    labels: list[Label] = field(default_factory=list)  # active only while tracing
    measure: Callable[[], dict[str, float]] = dict  # further figures, taken after the timed steps
    notes: list[str] = field(default_factory=list)
    hint: str = ""  # added to the error if the step fails

    def modules(self) -> list[torch.nn.Module]:
        return self.parts or ([self.model] if isinstance(self.model, torch.nn.Module) else [])

    def fingerprint(self) -> float:
        """Differs between workers if the target makes its weights or inputs from something that no seed reaches."""
        tensors = tensors_in(self.inputs) + [p for module in self.modules() for p in module.parameters()]
        plain = (t for t in tensors if type(t) in (torch.Tensor, torch.nn.Parameter) and t.layout == torch.strided)
        samples = (t.detach().flatten()[:64].cpu() for t in plain if not torch.nn.parameter.is_lazy(t))
        return sum(float(sample.to(torch.complex128).abs().nan_to_num(0, 0, 0).sum()) for sample in samples)

    def for_inference(self) -> "Workload":
        for module in self.modules():
            module.eval()
        self.grad_mode = torch.no_grad
        return self

    def for_training(self) -> "Workload":
        parameters = [p for module in self.modules() for p in module.train().parameters() if p.requires_grad]
        if not parameters:
            raise DiagError("--task train needs an nn.Module with parameters that require gradients.")
        optimizer = torch.optim.AdamW(parameters, lr=_LEARNING_RATE)

        def step(model: Any, inputs: Any) -> Any:
            optimizer.zero_grad()
            loss = _loss(call_model(model, inputs))
            loss.backward()
            optimizer.step()
            return loss.detach()

        self.step, self.trains = step, True
        return self


def _loss(output: Any) -> torch.Tensor:
    own = output.get("loss") if isinstance(output, Mapping) else output
    if isinstance(own, torch.Tensor) and own.ndim == 0:
        return own
    for _, value in leaves(output):
        if isinstance(value, torch.Tensor) and value.requires_grad:
            return value.float().square().mean()
    raise DiagError("--task train found no output that depends on the parameters. Define step(model, inputs).")
