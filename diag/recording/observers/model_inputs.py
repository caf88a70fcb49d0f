"""Notes what a script gives its model: how the inputs' shapes change, and how much of them is padding."""

from contextlib import suppress
from typing import Any

import numpy as np
import torch

from diag.evidence import Evidence, PaddedBatch, Phase
from diag.gpus import is_simulated
from diag.recording import locations
from diag.recording.hooks.torch_internals import unseen_by_modes
from diag.recording.instruments.call_kinds import token_tensors, token_width

_BATCHES_READ = 8
_MAX_TOKENS = 2**22


class InputWatch:
    def __init__(self, evidence: Evidence) -> None:
        self._evidence, self._batches_left = evidence, _BATCHES_READ

    def note(self, inputs: tuple[Any, ...], phase: Phase, is_training: bool) -> None:
        if phase == Phase.WARM_UP and self._batches_left:  # reading values waits for the GPU, so never while timing
            locations.locate(locations.users_stack())  # the first look at a line reads its file, and is slow
            self._batches_left -= 1
            with suppress(RuntimeError), unseen_by_modes():  # it fails under vmap
                self._note_padding(token_tensors(inputs))
        elif phase == Phase.TIMED and (log := self._evidence.host_log):
            if not (log.input_shapes or log.token_widths):
                log.called_at = locations.locate(locations.users_stack())
            if token_width(inputs) != 1:  # beside one new token, only the attention mask grows
                log.input_shapes.append(largest_shape(inputs))
            if not is_training and (width := token_width(inputs)):
                log.token_widths.append(width)

    def _note_padding(self, tensors: list[torch.Tensor]) -> None:
        if len({x.shape for x in tensors}) != 1 or not all(map(_can_be_read, tensors)):
            return
        # Constant tensors, such as token types, say nothing. Negative numbers mark labels, and not tokens.
        arrays = [array for x in tensors if 0 <= (array := x.cpu().numpy()).min() < array.max()]
        if not arrays:
            return
        sides = (np.min([_padding_by_row(array[:, ::way]) for array in arrays], axis=0) for way in (1, -1))
        padding, width = max(sides, key=np.min), arrays[0].shape[1]
        self._evidence.workload.padded_batches.append(
            PaddedBatch(
                width=width,
                longest=width - int(padding.min()),
                shortest=width - int(padding.max()),
                at=locations.locate(locations.users_stack()),
            )
        )


def largest_shape(inputs: tuple[Any, ...]) -> list[int]:
    dense = (x for x in inputs if type(x) is torch.Tensor and not x.is_nested)
    return list(max((x.shape for x in dense), key=torch.Size.numel, default=()))


def _can_be_read(x: torch.Tensor) -> bool:
    if x.is_cuda:
        if is_simulated(torch.cuda.get_device_name(x.device)) or torch.cuda.get_sync_debug_mode():
            return False
    elif not x.is_cpu:
        return False
    return x.layout == torch.strided and 0 < x.numel() <= _MAX_TOKENS


def _padding_by_row(array: np.ndarray) -> np.ndarray:
    """How many places at the start of each row hold the value that the first row starts with."""
    return np.cumprod(array == array[0, 0], axis=1).sum(axis=1)
