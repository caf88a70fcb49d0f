"""What kind of step a call of a model begins."""

from typing import Any

import torch

TRAIN, EVAL, PREFILL, DECODE = "train", "eval", "prefill", "decode"
_TOKEN_DTYPES = (torch.int64, torch.int32)


def kind_of_call(root: Any, inputs: tuple[Any, ...]) -> str:
    if trains(root):
        return TRAIN
    width = token_width(inputs)
    return EVAL if width is None else DECODE if width == 1 else PREFILL


def token_width(inputs: tuple[Any, ...]) -> int | None:
    """Token ids are the narrowest integers: an attention mask is as wide as the whole sequence."""
    return min((x.shape[-1] for x in token_tensors(inputs)), default=None)


def token_tensors(inputs: tuple[Any, ...]) -> list[torch.Tensor]:
    plain = (x for x in inputs if type(x) is torch.Tensor and not x.is_nested)
    return [x for x in plain if x.ndim == 2 and x.dtype in _TOKEN_DTYPES]


def trains(root: Any) -> bool:
    return torch.is_grad_enabled() and getattr(root, "training", True)


def evaluates(root: Any) -> bool:
    return not (torch.is_grad_enabled() or getattr(root, "training", True))
