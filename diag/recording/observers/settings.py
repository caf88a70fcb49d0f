"""Notes the user's lines that change a setting of the whole process."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from diag.evidence import Probe
from diag.recording import locations
from diag.recording.hooks.patching import watch_calls
from diag.recording.recorder import Recorder


def watch_settings(recorder: Recorder, stack: ExitStack, is_from_start: bool) -> None:
    def watch(owner: Any, function: str, setting: Callable[..., str]) -> None:
        def on_call(*args: Any, **kwargs: Any) -> None:
            if frames := locations.users_stack():
                recorder.evidence.code.set_at[setting(*args, *kwargs.values())] = locations.locate(frames)

        watch_calls(stack, owner, function, on_call, recorder.on_error(Probe.SETTINGS), stays=owner is torch)

    if is_from_start:  # later, the program may hold the originals, and could no longer pickle them
        watch(torch, "set_default_dtype", lambda dtype: f"default dtype {str(dtype).removeprefix('torch.')}")
        watch(torch, "set_num_threads", lambda *_: "threads")
        watch(torch, "use_deterministic_algorithms", lambda *_: "deterministic")
    for hook in ("forward_hook", "forward_pre_hook", "full_backward_hook"):
        watch(torch.nn.Module, f"register_{hook}", lambda *_: "hook")
    watch(torch.nn.parallel.DistributedDataParallel, "no_sync", lambda *_: "no_sync")
    for mode in (torch.autograd.set_detect_anomaly, torch.autograd.detect_anomaly):
        watch(mode, "__init__", lambda *_: "anomaly")
