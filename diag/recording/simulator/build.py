"""Compiles the simulator, once for each torch and each version of its source, into the user's cache."""

import hashlib
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock

from diag.errors import DiagError
from diag.recording.simulator.stubs import stub_source
from diag.recording.simulator.toolchain import Toolchain
from diag.store import cache_folder

CUDA_LIBRARY = "libcuda.so.1"
VALUES_LIBRARY = "libdiag_values.so"
_NATIVE = Path(__file__).with_name("native")
_VALUES_SOURCE = _NATIVE / "values.cpp"


def build_folder(toolchain: Toolchain) -> Path:
    digest = hashlib.sha256(f"{toolchain.torch_folder} {toolchain.torch_version} {toolchain.compiler}".encode())
    for source in (*sorted(_NATIVE.iterdir()), Path(__file__), Path(__file__).with_name("stubs.py")):
        digest.update(source.read_bytes())
    return cache_folder() / f"simulator-{digest.hexdigest()[:16]}"


def built(toolchain: Toolchain) -> Path:
    """The folder that holds the libraries. Processes that start together wait for one of them to build it."""
    folder = build_folder(toolchain)
    if folder.exists():
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"), tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            if not folder.exists():
                _compile(toolchain, Path(scratch)).rename(folder)
    except OSError as error:
        raise DiagError(
            f"The simulated GPU cannot be built in {folder.parent}: {error.strerror}. Set DIAG_CACHE to another folder."
        ) from None
    return folder


def _compile(toolchain: Toolchain, scratch: Path) -> Path:
    output, stubs, whole = scratch / "built", scratch / "stubs.cpp", scratch / "whole.cpp"
    output.mkdir()
    stubs.write_text(stub_source(toolchain))
    # As one file, so that CUDA's headers are parsed once.
    parts = [source for source in sorted(_NATIVE.glob("*.cpp")) if source != _VALUES_SOURCE]
    whole.write_text("".join(f'#include "{source.name}"\n' for source in parts))
    common = [toolchain.compiler, "-std=c++20", "-O1", "-w", "-fPIC", "-shared"]
    cuda = [
        *(f"-I{folder}" for folder in (_NATIVE, *toolchain.cuda_includes)),
        *(str(whole), str(stubs), "-ldl", f"-Wl,-soname,{CUDA_LIBRARY}"),
        # It is loaded first into every process, where the system's libstdc++ could shadow a newer one of conda's.
        *("-static-libstdc++", "-Wl,--exclude-libs,ALL", "-o", str(output / CUDA_LIBRARY)),
    ]
    values = [
        *(f"-I{toolchain.torch_folder / 'include'}", str(_VALUES_SOURCE)),
        *(f"-L{toolchain.torch_folder / 'lib'}", "-ltorch_cpu", "-lc10", "-o", str(output / VALUES_LIBRARY)),
    ]
    with ThreadPoolExecutor() as pool:
        list(pool.map(_run_compiler, (common + cuda, common + values)))
    for name in ("libcuda.so", "libnvidia-ml.so.1"):  # the first is for -lcuda
        (output / name).symlink_to(CUDA_LIBRARY)
    return output


def _run_compiler(command: list[str]) -> None:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "error" in line] or done.stderr.splitlines()[-1:]
        raise DiagError(
            "The simulated GPU does not compile here. It needs g++ 10 or later, and a torch that "
            f"docs/simulator.md lists. The compiler said: {' '.join(errors[:3])[:600]}"
        )
