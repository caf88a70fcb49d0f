"""Notes the user's lines that change a setting of the whole process."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from diag.evidence import Location
from diag.recording import locations
from diag.recording.probes.patching import wrap


def watch_settings(stack: ExitStack, set_at: dict[str, Location]) -> None:
    def watch(owner: Any, function: str, setting: Callable[..., str]) -> None:
        def around(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_dynamo_compiling() and (frames := locations.users_stack()):
                set_at[setting(*args, *kwargs.values())] = locations.locate(frames)
            return original(*args, **kwargs)

        wrap(stack, owner, function, around)

    watch(torch, "set_default_dtype", lambda dtype: f"default dtype {str(dtype).removeprefix('torch.')}")
    watch(torch, "set_num_threads", lambda *_: "threads")
    watch(torch, "use_deterministic_algorithms", lambda *_: "deterministic")
    for hook in ("forward_hook", "forward_pre_hook", "full_backward_hook"):
        watch(torch.nn.Module, f"register_{hook}", lambda *_: "hook")
    for mode in (torch.autograd.set_detect_anomaly, torch.autograd.detect_anomaly):
        watch(mode, "__init__", lambda *_: "anomaly")
