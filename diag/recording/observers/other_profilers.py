"""Notices a profiler starting. Only one can run at a time."""

from collections.abc import Callable
from contextlib import ExitStack

from torch.autograd import profiler, profiler_legacy

from diag.evidence import Probe
from diag.recording.hooks.patching import watch_calls
from diag.recording.recorder import Recorder

# Every profiler of torch's goes through these names, emit_nvtx too. diag's own does not.
_STARTS = (
    (profiler, "_prepare_profiler"),
    (profiler, "_enable_profiler"),
    (profiler_legacy, "_enable_profiler_legacy"),
)


def before_any_profiler(recorder: Recorder, stack: ExitStack, notify: Callable[[], None]) -> None:
    with recorder.probing(Probe.OTHER_PROFILERS):
        for module, name in _STARTS:
            watch_calls(stack, module, name, lambda *_, **__: notify(), recorder.on_error(Probe.OTHER_PROFILERS))
