"""Starts and stops torch's profiler from beneath its Python classes.

Those import Inductor, set environment variables and synchronise the current GPU, which the program may never use.
"""

import ctypes
import json
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch.autograd import profiler as autograd_profiler

_EVENTS_PER_BLOCK = 512
_BLOCKS_MADE = (  # how many blocks of operator events the profiler has allocated in this process
    "_ZZN5torch8profiler4impl19ThreadLocalSubqueue14TorchOpStorage10EventBlockINS1_21KinetoObserverContext5EventE"
    "Lm512EEC4EvE8counter_"
)
_GET_THREAD_STATE = "_ZN3c1020ThreadLocalDebugInfo7currentEv"
_SET_THREAD_STATE = "_ZN3c1020ThreadLocalDebugInfo22_forceCurrentDebugInfoESt10shared_ptrIS0_E"
_CONFIG_LOADER = "_ZN9libkineto12ConfigLoader8instanceEv"
_STOP_CONFIG_THREAD = "_ZN9libkineto12ConfigLoader10stopThreadEv"
_JOIN = "_ZN5torch8autograd8profiler27enableProfilerInChildThreadEv"
_LEAVE = "_ZN5torch8autograd8profiler28disableProfilerInChildThreadEv"
_IS_RUNNING = "_ZN5torch8autograd8profiler29isProfilerEnabledInMainThreadEv"
_ONLY_ERRORS = 2


class _SharedPointer(ctypes.Structure):
    """Larger than C++'s shared_ptr, so that ctypes returns it through the hidden pointer that C++ uses."""

    _fields_ = (("words", ctypes.c_void_p * 4),)


def is_profiling() -> bool:
    """On this thread, or through torch's own classes on any."""
    return bool(torch.autograd._profiler_enabled() or autograd_profiler._is_profiler_enabled)


def why_not_trace_python() -> str | None:
    """What keeps torch's tracer of Python calls from running beside this program, if anything does."""
    monitoring = getattr(sys, "monitoring", None)
    if sys.getprofile() or threading.getprofile() or (monitoring and monitoring.get_tool(monitoring.PROFILER_ID)):
        return "a Python profiler such as cProfile is running, and torch's Python tracer would replace it"
    if torch.nn.Module.__call__ is not torch.nn.Module._wrapped_call_impl:  # it reads `self` there, unchecked
        return "the program has replaced Module.__call__, which can crash torch's Python tracer"
    return None


def start(device: torch.device, with_shapes: bool, with_stacks: bool) -> None:
    settings = autograd_profiler.profile(
        use_device=None if device.type in ("cpu", "mps") else device.type,
        use_kineto=True,
        record_shapes=with_shapes,
        profile_memory=with_shapes,
        with_stack=with_stacks,
    )
    earlier = torch.empty(64, device="cpu")
    with _quiet_kineto(), _quiet_first_start():
        torch.autograd._prepare_profiler(settings.config(create_trace_id=True), settings.kineto_activities)
    _keep_forks_safe()
    torch.autograd._enable_profiler(settings.config(), settings.kineto_activities)
    autograd_profiler._run_on_profiler_start()
    with _quiet_c10():  # torch warns of the first block that is freed and was allocated untraced: let that be ours
        del earlier
    if distributed := torch.profiler.profile._get_distributed_info(None):
        torch.autograd._add_metadata_json("distributedInfo", json.dumps(distributed, default=str))


def stop() -> Any:
    """The recorded trace, which has `save(path)`. None if this thread's profiler never started."""
    try:
        with _quiet_c10():  # torch warns of each range of the program's that is still open
            return torch.autograd._disable_profiler() if torch.autograd._profiler_enabled() else None
    finally:
        autograd_profiler._run_on_profiler_stop()


def can_change_threads() -> bool:
    with suppress(OSError):
        return all(hasattr(_library("torch_cpu"), name) for name in (_JOIN, _LEAVE, _IS_RUNNING))
    return False


def leave_this_thread() -> None:
    """The profiler then belongs to no thread, and records no operators, until one joins it."""
    if torch.autograd._profiler_enabled():  # C++ would throw, and through ctypes that ends the process
        ctypes.PYFUNCTYPE(None)((_LEAVE, _library("torch_cpu")))()


def join_this_thread() -> None:
    """For one thread at a time: torch keeps a single handle on the profiler's callbacks."""
    if (
        not torch.autograd._profiler_enabled()
        and ctypes.PYFUNCTYPE(ctypes.c_bool)((_IS_RUNNING, _library("torch_cpu")))()
    ):
        ctypes.PYFUNCTYPE(None)((_JOIN, _library("torch_cpu")))()


def drop_in_forked_child() -> None:
    """Stopping would call CUPTI, whose threads the child lacks. So its copy of the profiler's state is let go of."""
    autograd_profiler._run_on_profiler_stop()
    if type(sys.getprofile()).__name__ == "TraceContext":  # torch's tracer of Python calls
        sys.setprofile(None)
    if not torch.autograd._profiler_enabled():
        return
    try:
        # The first call takes a reference that is never given back, so that no destructor runs.
        ctypes.CFUNCTYPE(_SharedPointer)((_GET_THREAD_STATE, _library("c10")))()
        set_state = ctypes.CFUNCTYPE(None, ctypes.c_void_p)((_SET_THREAD_STATE, _library("c10")))
        set_state(ctypes.byref(_SharedPointer()))
    except (OSError, AttributeError):
        torch._C._autograd._enable_record_function(False)


def events_recorded() -> int | None:
    """Operators and ranges, since the process began. None where this build of torch does not show its counter."""
    blocks = _block_counter()
    return None if blocks is None else blocks.value * _EVENTS_PER_BLOCK


@contextmanager
def operators_unrecorded() -> Iterator[None]:
    """A running profiler then hears of no operator or range. It is not paused, and a GPU's tracing goes on."""
    was_enabled = autograd_profiler._is_profiler_enabled
    autograd_profiler._is_profiler_enabled = False
    torch._C._autograd._enable_record_function(False)  # autograd's threads inherit it from this one
    try:
        yield
    finally:
        torch._C._autograd._enable_record_function(True)
        autograd_profiler._is_profiler_enabled = was_enabled


@cache
def _keep_forks_safe() -> None:
    """Kineto now has a thread that waits for new settings. A forked child would wait for that thread at its exit."""
    if "KINETO_USE_DAEMON" in os.environ:  # then the thread is the program's own, and was there before
        return
    with suppress(OSError, AttributeError):
        loader = ctypes.PYFUNCTYPE(ctypes.c_void_p)((_CONFIG_LOADER, _library("torch_cpu")))()
        stop_thread = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)((_STOP_CONFIG_THREAD, _library("torch_cpu")))
        os.register_at_fork(before=partial(stop_thread, loader))


@cache
def _library(name: str) -> ctypes.CDLL:
    return ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / f"lib{name}.so"))


@cache
def _block_counter() -> ctypes.c_uint64 | None:
    with suppress(OSError, ValueError):
        return ctypes.c_uint64.in_dll(_library("torch_cpu"), _BLOCKS_MADE)
    return None


@contextmanager
def _quiet_kineto() -> Iterator[None]:
    """It reads this once, and would otherwise log each start and stop into the script's output."""
    if "KINETO_LOG_LEVEL" in os.environ:
        yield
        return
    os.environ["KINETO_LOG_LEVEL"] = "6"
    try:
        yield
    finally:
        os.environ.pop("KINETO_LOG_LEVEL", None)


@contextmanager
def _quiet_first_start() -> Iterator[None]:
    """Off the main thread, Kineto prints a harmless error through C's stderr. Python's own is left as it is."""
    if sys.platform != "linux" or threading.get_ident() == threading.main_thread().ident:
        yield
        return
    stream = ctypes.c_void_p.in_dll(ctypes.CDLL(None), "stderr")
    before, stream.value = stream.value, _null_stream()
    try:
        yield
    finally:
        stream.value = before


@cache
def _null_stream() -> int:
    """It is never closed, since another thread may still be writing to it."""
    open_stream = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p, ctypes.c_char_p)(("fopen", ctypes.CDLL(None)))
    return int(open_stream(os.fsencode(os.devnull), b"we"))


@contextmanager
def _quiet_c10() -> Iterator[None]:
    level = ctypes.c_int()
    with suppress(OSError, ValueError):
        level = ctypes.c_int.in_dll(_library("c10"), "FLAGS_caffe2_log_level")
    before, level.value = level.value, max(level.value, _ONLY_ERRORS)
    try:
        yield
    finally:
        level.value = before
