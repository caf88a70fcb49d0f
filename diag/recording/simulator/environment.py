"""The environment variables that put a child process on the simulated GPU."""

import os
from collections.abc import Callable
from pathlib import Path

from diag.gpus import MAX_SIMULATED_GPUS, SIMULATED_MARK, parse_gpus
from diag.recording.isolation.private_files import place_for_writes
from diag.recording.simulator.build import CUDA_LIBRARY, VALUES_LIBRARY, build_folder, built
from diag.recording.simulator.toolchain import find_toolchain


def prepare_simulator(progress: Callable[[str, float | None], None] | None = None) -> None:
    """Builds it, or says why it cannot run, before any run folder is made."""
    toolchain = find_toolchain()
    place_for_writes()
    if progress and not build_folder(toolchain).exists():
        progress("building the simulated GPU (first use only)", None)
    built(toolchain)


def compiler_caches() -> Path:
    """Autotuning learns nothing true here, so its choices must never reach the caches of real runs."""
    return built(find_toolchain()) / "caches"


def simulator_environment(gpus: str, at_least: int = 1, may_outgrow: bool = False) -> dict[str, str]:
    """With `may_outgrow`, a model that does not fit runs on, so that its whole need can be reported."""
    gpu, count = parse_gpus(gpus)
    count = min(max(count, at_least), MAX_SIMULATED_GPUS)
    folder = built(find_toolchain())
    # The loader splits LD_PRELOAD at spaces, and LD_LIBRARY_PATH only at colons.
    library = CUDA_LIBRARY if " " in str(folder) else str(folder / CUDA_LIBRARY)
    model = {
        "NAME": gpu.name + SIMULATED_MARK,
        "COUNT": count,
        "MAJOR": gpu.capability[0],
        "MINOR": gpu.capability[1],
        "MULTIPROCESSORS": gpu.multiprocessors,
        "THREADS": gpu.threads_per_multiprocessor,
        "SHARED_BYTES": gpu.shared_bytes_per_multiprocessor,
        "L2_BYTES": gpu.l2_bytes,
        "MEMORY_BYTES": gpu.memory_bytes,
        "OUTGROW": int(may_outgrow),
        "VALUES": folder / VALUES_LIBRARY,
    }
    caches = compiler_caches()
    return {f"DIAG_SIMULATOR_{name}": str(value) for name, value in model.items()} | {
        "LD_PRELOAD": _before(library, "LD_PRELOAD"),
        "LD_LIBRARY_PATH": _before(str(folder), "LD_LIBRARY_PATH"),
        "TRITON_LIBCUDA_PATH": str(folder),
        "TORCHINDUCTOR_CACHE_DIR": str(caches / "torchinductor_simulated"),
        "TRITON_CACHE_DIR": str(caches / "triton"),
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(count))),
    }


def _before(path: str, variable: str) -> str:
    return os.pathsep.join(filter(None, (path, os.environ.get(variable))))
