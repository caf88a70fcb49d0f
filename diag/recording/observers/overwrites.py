"""Finds outputs that the user's code needs after a CUDA graph would have overwritten them.

An old output that is merely still referenced, like `out` during `out = model(x)`, does no harm. So each one is turned
into a tripwire that notices being read, and is otherwise reported only if it outlives the step.
"""

import gc
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from diag.evidence import Location
from diag.recording import locations
from diag.recording.hooks.patching import hide_from_dynamo

_MAX_SEARCHES = 12  # each one walks every Python object
_METADATA = ("__get__", "size", "dim", "numel", "stride", "data_ptr", "untyped_storage", "__len__")


def storages(values: Iterable[Any]) -> set[StorageWeakRef]:
    plain = (value for value in values if type(value) in (torch.Tensor, torch.nn.Parameter))
    return {StorageWeakRef(tensor.untyped_storage()) for tensor in plain if tensor.layout == torch.strided}


class OverwriteWatch:
    def __init__(self, report: Callable[[Location | None, str], None]) -> None:
        self.active = False
        self._report = report
        self._fresh: dict[StorageWeakRef, Location] = {}
        self._stale: dict[StorageWeakRef, Location] = {}
        self._fresh_gradients: set[StorageWeakRef] = set()
        self._stale_gradients: set[StorageWeakRef] = set()
        self._searches = 0
        watch = self

        class Tripwire(torch.Tensor):
            @classmethod
            def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                if getattr(function, "__name__", "") not in _METADATA:
                    watch._found(locations.locate(locations.users_stack()), "it is read here")
                with torch._C.DisableTorchFunctionSubclass():
                    return function(*args, **kwargs or {})

        hide_from_dynamo(Tripwire.__torch_function__.__func__)  # type: ignore[attr-defined]
        self._tripwire = Tripwire

    def made(self, outputs: set[StorageWeakRef]) -> None:
        if self.active:
            self._fresh |= dict.fromkeys(outputs, locations.call_site())

    def made_gradients(self, gradients: set[StorageWeakRef]) -> None:
        if self.active and any(not gradient.expired() for gradient in self._stale_gradients):
            at = locations.locate(locations.users_stack())
            self._found(at, "gradients accumulate in it: allocate .grad beforehand, and zero it in place")
        self._fresh_gradients |= gradients

    def new_generation(self, inputs: set[StorageWeakRef]) -> None:
        alive = {output: at for output, at in self._fresh.items() if not output.expired()}
        self._stale_gradients, self._fresh_gradients, self._fresh = self._fresh_gradients, set(), {}
        self._stale |= alive
        if self.active and inputs & self._stale.keys():
            self._found(locations.call_site(), "it is passed to a later call")
        elif self.active and alive and self._searches < _MAX_SEARCHES:
            self._searches += 1
            for tensor in _objects_of(torch.Tensor):
                if _storage(tensor) in alive:
                    tensor.__class__ = self._tripwire

    def end_step(self) -> None:
        for output, at in self._stale.items():
            if self.active and not output.expired():
                self._found(at, "")

    def stop(self) -> None:
        self.active = False
        for tensor in _objects_of(self._tripwire) if self._searches else ():
            tensor.__class__ = torch.Tensor

    def _found(self, at: Location | None, text: str) -> None:
        if self.active:
            self.stop()
            self._report(at, text)


def _objects_of(kind: type) -> list[Any]:
    return [found for found in gc.get_objects() if type(found) is kind]


def _storage(tensor: torch.Tensor) -> StorageWeakRef | None:
    try:
        return StorageWeakRef(tensor.untyped_storage())
    except (RuntimeError, NotImplementedError):  # the compiler's own stand-in tensors have none
        return None
