"""What works on this machine, and how to fix the rest."""

import os
import subprocess
import sys
from collections.abc import Iterator
from importlib import metadata
from typing import Any

from msgspec import Struct

from diag.errors import DiagError
from diag.gpus import GPUS
from diag.nsys_tool import Nsys
from diag.processes import describe_exit
from diag.recording.backend_names import BACKENDS, entry_points
from diag.recording.simulator.environment import prepare_simulator, simulator_environment


class Check(Struct):
    kind: str
    name: str
    ok: bool
    detail: str


def examine() -> list[Check]:
    try:
        return [*_with_torch(), *_tools()]
    except ImportError as error:
        return [
            Check(
                "machine", "torch", False, f"{error}. Install PyTorch to run models; analysing traces does not need it."
            ),
            *_tools(),
        ]


def _with_torch() -> Iterator[Check]:
    import torch

    from diag.recording.backends.context import require
    from diag.recording.backends.torch_compile import cpp_compiler
    from diag.recording.instruments.accelerator import choose_device, device_name

    device = choose_device(None)
    yield Check("machine", "torch", True, str(torch.__version__))
    if device.type == "cuda":
        problem = _kernel_problem(device)
        yield Check("machine", "GPU", not problem, problem or f"{device_name(device)}, which ran a kernel")
    elif torch.version.cuda or torch.version.hip:
        yield Check("machine", "GPU", False, "torch sees no GPU; check nvidia-smi")
    else:
        yield Check("machine", "GPU", False, "this is a CPU build of torch")
    yield Check("machine", "C++ compiler", bool(cpp_compiler()), cpp_compiler() or "install g++, or set CXX")
    yield _simulator()
    for name, backend in BACKENDS.items():
        try:
            require(name, device)
            detail = backend.summary
            if backend.cuda_graphs and device.type != "cuda":
                detail += "; CUDA graphs do not run on a CPU"
            if backend.module in ("thunder_jit", "thunder_fx"):
                detail += _thunder(device.type)
            yield Check("backend", name, True, detail)
        except DiagError as error:
            yield Check("backend", name, False, str(error))
    for name, entry in entry_points().items():
        yield Check("backend", name, True, f"entry point {entry.value}")


def _kernel_problem(device: Any) -> str | None:
    """torch lists a GPU that is busy, or that its kernels were not built for, like any other."""
    import torch

    try:
        answer = (torch.ones(2, device=device) + 1).sum().item()
    except RuntimeError as error:
        return f"torch sees the GPU, but a test kernel fails: {str(error).strip().splitlines()[0]}"
    return None if answer == 4 else f"torch sees the GPU, but a test kernel returned {answer} instead of 4"


def _simulator() -> Check:
    try:
        prepare_simulator()
        environment = os.environ | simulator_environment("a100")
    except DiagError as error:
        return Check("machine", "simulated GPU", False, str(error))
    code = "import torch; assert (torch.ones(2, device='cuda') + 1).sum().item() == 4"
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    if done.returncode:
        last_words = done.stderr.strip().rpartition("\n")[2]
        return Check(
            "machine",
            "simulated GPU",
            False,
            f"it was built, but torch {describe_exit(done.returncode)} on it. {last_words}",
        )
    return Check("machine", "simulated GPU", True, f"--simulate {', '.join(GPUS)}")


def _thunder(device_type: str) -> str:
    from diag.recording.backends.thunder_jit import import_or_explain, nvfuser_warning

    thunder = import_or_explain([])
    warning = device_type == "cuda" and nvfuser_warning(thunder, [])
    return f". {warning}" if warning else ""


def _tools() -> Iterator[Check]:
    try:
        nsys = Nsys.find()
        yield Check("tool", "nsys", True, f"{nsys.version()} at {nsys.path}")
    except DiagError as error:
        yield Check("tool", "nsys", False, str(error))
    for package in ("tensorboard", "torch-tb-profiler", "transformers", "diffusers"):
        try:
            yield Check("tool", package, True, metadata.version(package))
        except metadata.PackageNotFoundError:
            yield Check("tool", package, False, f"pip install {package}")
