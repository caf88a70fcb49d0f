"""torch.compile, in its modes and with any Dynamo backend."""

import os
import shutil
import sys
import sysconfig
from typing import Any

import torch

from diag.errors import Unavailable, suggest
from diag.evidence import SignalKind
from diag.recording.backend_names import compile_arguments
from diag.recording.backends.context import Context, need_package
from diag.recording.observers.dynamo import graphs_compiled


def cpp_compiler() -> str | None:
    return shutil.which(os.environ.get("CXX") or {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++"))


def require_triton(name: str) -> None:
    """It compiles a small C extension at its first launch."""
    need_package("triton", name, "triton")
    if not any(map(shutil.which, [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"])):
        raise Unavailable(f"{name} needs a C compiler, for Triton. Install gcc, or set CC.")
    if not os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h")):
        raise Unavailable(f"{name} needs Python's headers, for Triton. Install python3-dev.")


def require(device: torch.device, name: str) -> None:
    backend = compile_arguments(name).get("backend", "inductor")
    known = torch.compiler.list_backends(exclude_tags=()) if backend != "inductor" else [backend]
    if backend not in known:
        raise Unavailable(f"Dynamo has no backend '{backend}'. {suggest(backend, known)}")
    if backend == "inductor" and device.type in ("cuda", "xpu"):
        require_triton(name)
    elif backend == "inductor" and not cpp_compiler():
        raise Unavailable(f"{name} needs a C++ compiler on a CPU. Install g++, or set CXX.")


def apply(context: Context, name: str) -> None:
    compile_forward(context, name, **compile_arguments(name) | context.compile_arguments)


def compile_forward(context: Context, name: str, **arguments: Any) -> None:
    context.replace_forward(lambda model: torch.compile(getattr(model, "forward", model), **arguments))

    def prove() -> None:
        explained = context.recorder.saw(
            SignalKind.WRAPPER_UNUSED, SignalKind.NOTHING_COMPILED, SignalKind.BREAK, SignalKind.FALLBACK
        )
        if not graphs_compiled() and not explained:
            context.no_effect(name, "Dynamo compiled no graph")

    context.afterwards.append(prove)
