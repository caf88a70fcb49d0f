"""Notices a profiler starting. Only one can run at a time."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from diag.recording.probes.patching import wrap


def before_any_profiler(stack: ExitStack, notify: Callable[[], None]) -> None:
    def around(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        notify()
        return original(*args, **kwargs)

    wrap(stack, torch.autograd.profiler.profile, "_prepare_trace", around)
