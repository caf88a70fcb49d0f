"""What kind of step a call of a model begins."""

from typing import Any

import torch

TRAIN, EVAL, PREFILL, DECODE = "train", "eval", "prefill", "decode"
_TOKEN_DTYPES = (torch.int64, torch.int32)


def kind_of_call(root: Any, inputs: tuple[Any, ...]) -> str:
    if trains(root):
        return TRAIN
    # Token ids are the narrowest: an attention mask is as wide as the whole sequence.
    widths = [x.shape[-1] for x in inputs if type(x) is torch.Tensor and x.ndim == 2 and x.dtype in _TOKEN_DTYPES]
    if not widths:
        return EVAL
    return DECODE if min(widths) == 1 else PREFILL


def trains(root: Any) -> bool:
    return torch.is_grad_enabled() and getattr(root, "training", True)


def evaluates(root: Any) -> bool:
    return not (torch.is_grad_enabled() or getattr(root, "training", True))
