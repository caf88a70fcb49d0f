"""Knows when the program is capturing a CUDA graph, on any thread. A sync of diag's would then ruin the capture."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from weakref import WeakSet

import torch

from diag.evidence import Probe
from diag.recording.hooks.patching import Leave, watch_calls
from diag.recording.hooks.torch_internals import instances_of
from diag.recording.instruments import accelerator
from diag.recording.recorder import Recorder

_UNSAFE_HIP = "7.2.26015"  # the build that came with ROCm 7.2.0


class CaptureWatch:
    def __init__(self, recorder: Recorder, stack: ExitStack) -> None:
        self.before_capture: Callable[[], None] = lambda: None
        self._capturing: WeakSet[Any] = WeakSet()
        on_error = recorder.on_error(Probe.GRAPH_CAPTURES)
        watch_calls(stack, torch.cuda.CUDAGraph, "capture_begin", self._on_begin, on_error)
        watch_calls(stack, torch.cuda.CUDAGraph, "capture_end", self._on_end, on_error)

    def has_begun(self) -> bool:
        """Without asking CUDA, and so for any thread to call."""
        return bool(self._capturing)

    def is_capturing(self) -> bool:
        return bool(self._capturing) or accelerator.is_capturing()

    def _on_begin(self, graph: Any, *_: object, **__: object) -> None:
        self.before_capture()
        self._capturing.add(graph)

    def _on_end(self, graph: Any) -> Leave:
        return lambda: self._capturing.discard(graph)


def toolkit_that_hangs_on_graphs() -> str | None:
    """Its name, if tracing a graph's replay can hang with it: pytorch/pytorch#135003, sgl-project/sglang#34452."""
    if torch.version.hip:
        return "ROCm 7.2.0" if torch.version.hip.startswith(_UNSAFE_HIP) else None
    return f"CUDA {torch.version.cuda}" if is_before_cuda_12_6() else None


def is_before_cuda_12_6() -> bool:
    """That release mended CUPTI's faults with CUDA graphs."""
    return bool(torch.version.cuda) and tuple(map(int, torch.version.cuda.split(".")[:2])) < (12, 6)


def has_graphs() -> bool:
    return bool(instances_of(torch.cuda.CUDAGraph))
