"""Finds what the simulator is built from, without importing torch, and says what is missing."""

import importlib.util
import os
import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from diag.errors import DiagError

_OLDEST_TORCH = (2, 9)  # the first that lets an operator's kernel be wrapped
_HEADERS = ("cuda_runtime_api.h", "crt/host_defines.h", "cupti.h", "cudnn.h")
_INSTALL_TORCH = "Install torch's CUDA build from PyPI, which needs no GPU: pip install --force-reinstall torch"


@dataclass(frozen=True)
class Toolchain:
    torch_folder: Path
    torch_version: str
    compiler: str
    symbol_lister: str
    cuda_includes: tuple[Path, ...]
    triton_folder: Path | None


def find_toolchain() -> Toolchain:
    if sys.platform != "linux":
        raise _cannot("it needs Linux. A Linux container works, and needs no GPU.")
    torch_folder = _package_folder("torch")
    if torch_folder is None:
        raise _cannot(f"torch is not installed. {_INSTALL_TORCH}")
    described = re.search(r"__version__ = '((\d+)\.(\d+).*?)'", (torch_folder / "version.py").read_text())
    version = described[1] if described else "of unknown version"
    if not (torch_folder / "lib" / "libtorch_cuda.so").exists():
        raise _cannot(f"torch {version} is not a CUDA build. {_INSTALL_TORCH}")
    if not described or (int(described[2]), int(described[3])) < _OLDEST_TORCH:
        raise _cannot(f"it needs torch 2.9 or later, and this is {version}. Upgrade torch.")
    compiler, lister = shutil.which(os.environ.get("CXX") or "g++"), shutil.which("nm")
    if not (compiler and lister):
        raise _cannot("it is compiled on first use, and g++ or nm is missing. Install g++, or set CXX.")
    triton_folder = _package_folder("triton")
    includes = _cuda_includes(triton_folder)
    for header in _HEADERS:
        if not any((folder / header).exists() for folder in includes):
            raise _cannot(f"{header} is missing, which comes with torch's own dependencies. {_INSTALL_TORCH}")
    return Toolchain(torch_folder, version, compiler, lister, includes, triton_folder)


def _cannot(why: str) -> DiagError:
    return DiagError(f"The simulated GPU cannot run here: {why}")


def _package_folder(name: str) -> Path | None:
    return next(iter(_package_folders(name)), None)


def _package_folders(name: str) -> list[Path]:
    spec = importlib.util.find_spec(name)
    return [Path(folder) for folder in spec.submodule_search_locations or ()] if spec else []


def _cuda_includes(triton_folder: Path | None) -> tuple[Path, ...]:
    """NVIDIA's wheels match torch's libraries. Triton's copy comes last, for the crt/ headers that those lack."""
    folders = [include for nvidia in _package_folders("nvidia") for include in sorted(nvidia.glob("*/include"))]
    if triton_folder:
        folders.append(triton_folder / "backends" / "nvidia" / "include")
    return tuple(folders)
