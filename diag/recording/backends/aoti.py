"""AOTInductor: export, compile to a package, and load it."""

import os
import tempfile

import torch

from diag.errors import Unavailable
from diag.recording.backends.context import Context
from diag.recording.backends.fixed_shapes import Runner, need_inference, replace_per_shape
from diag.recording.backends.torch_compile import cpp_compiler, require_triton
from diag.recording.hooks.torch_internals import compile_ahead_of_time


def require(device: torch.device, name: str) -> None:
    if not cpp_compiler():
        raise Unavailable(f"{name} needs a C++ compiler. Install g++, or set CXX.")
    if device.type == "cuda":
        require_triton(name)
        if torch.version.cuda and not _has_cuda_toolkit():
            raise Unavailable(f"{name} needs the CUDA toolkit {torch.version.cuda}. Install it, and set CUDA_HOME.")


def _has_cuda_toolkit() -> bool:
    from torch.utils.cpp_extension import CUDA_HOME

    return bool(CUDA_HOME) and os.path.exists(os.path.join(CUDA_HOME, "include", "cuda_runtime.h"))


def apply(context: Context, name: str) -> None:
    need_inference(context, name)

    def build(module: torch.nn.Module, examples: tuple[torch.Tensor, ...]) -> Runner:
        package = os.path.join(tempfile.mkdtemp(dir=context.scratch), "model.pt2")
        return compile_ahead_of_time(torch.export.export(module, examples, strict=False), package)

    replace_per_shape(context, name, build, opaque=True)
