"""The environment variables that put a child process on the simulated GPU."""

import os

from diag.gpus import SIMULATED_MARK, parse_gpus
from diag.recording.simulator.build import CUDA_LIBRARY, VALUES_LIBRARY, built
from diag.recording.simulator.toolchain import find_toolchain


def simulator_environment(gpus: str, may_outgrow: bool = False) -> dict[str, str]:
    """With `may_outgrow`, a model that does not fit runs on, so that its whole need can be reported."""
    gpu, count = parse_gpus(gpus)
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
    # Autotuning learns nothing true here, so its choices must never reach the caches of real runs.
    caches = folder / "caches"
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
