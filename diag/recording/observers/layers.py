"""Marks each module's call with its name in the model. Hooks would do, but Dynamo guards on them."""

from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import torch

from diag.recording.hooks.patching import hide_from_dynamo
from diag.recording.hooks.ranges import light_range
from diag.trace import names

MODULE_CALL = torch.nn.Module._call_impl.__code__


class LayerRanges:
    """A part of a trace function: `enter` returns the one for the module's own frame."""

    def __init__(self) -> None:
        self._labels: WeakKeyDictionary[torch.nn.Module, str] = WeakKeyDictionary()
        self._taken: set[str] = set()
        self._has_model = False
        self.open: dict[FrameType, Any] = {}
        hide_from_dynamo(self._in_call)

    def enter(self, frame: FrameType) -> Any:
        module = frame.f_locals["self"]
        if type(module).__hash__ is None or hasattr(module, "_orig_mod"):
            return None
        if module not in self._labels:
            self._name_all_in(module)
        frame.f_trace_lines = False
        marker = light_range(self._labels[module])
        marker.__enter__()
        self.open[frame] = marker
        return self._in_call

    def _in_call(self, frame: FrameType, event: str, value: object) -> Any:
        if event == "return" and frame in self.open:
            self.open.pop(frame).__exit__(None, None, None)
        return self._in_call

    def _name_all_in(self, root: torch.nn.Module) -> None:
        """The first model's layers have their own names. Another's follow the name of its class."""
        own, number = type(root).__name__, 1
        while own in self._taken:
            number += 1
            own = f"{type(root).__name__}#{number}"
        prefix = f"{own}." if self._has_model else ""
        self._has_model |= next(root.children(), None) is not None
        for path, module in root.named_modules():
            if type(module).__hash__ is not None and module not in self._labels:
                name = prefix + path.replace("_orig_mod.", "") if path else own
                self._labels[module] = names.layer_name(name, type(module).__name__)
                self._taken.add(name)
