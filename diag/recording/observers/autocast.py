"""Notices autocast for a GPU in a run that has none. torch turns it off, and the step runs in full precision."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from diag.evidence import Probe
from diag.recording.hooks.patching import watch_calls
from diag.recording.recorder import Recorder

_WARNING = (
    "The code asks for autocast on {0}, which has no effect on a CPU. The model ran in full precision here, so its "
    "times and kernels differ from those on {0}."
)


def watch_autocast(recorder: Recorder, stack: ExitStack) -> Callable[[], None]:
    """Returns what to call once the run is known to have been on a CPU."""
    asked_for: set[str] = set()

    def on_call(context: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
        is_enabled = args[1] if len(args) > 1 else kwargs.get("enabled", True)
        if is_enabled and device_type != "cpu":
            asked_for.add(device_type)

    def warn() -> None:
        if asked_for:
            recorder.evidence.warnings.append(_WARNING.format(", ".join(sorted(asked_for))))

    watch_calls(stack, torch.autocast, "__init__", on_call, recorder.on_error(Probe.AUTOCAST))
    return warn
