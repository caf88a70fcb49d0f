"""The GPU models that diag knows.

Memory is what CUDA reports, which is less than the model's nominal size. It was read from the headers of published
traces, and for the T4, L4 and RTX 4090 from published device listings. It varies by about 2% with the driver.
"""

import re
from dataclasses import dataclass

from diag.errors import DiagError, suggest

SIMULATED_MARK = " (simulated)"  # ends the device's name, so that a trace says so wherever it goes
MAX_SIMULATED_GPUS = 16
_KIB, _MIB = 1024, 1024**2


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    threads_per_multiprocessor: int
    shared_bytes_per_multiprocessor: int
    l2_bytes: int
    memory_bytes: int


GPUS = {
    "t4": Gpu("Tesla T4", (7, 5), 40, 1024, 64 * _KIB, 4 * _MIB, 15_095 * _MIB),
    "a100": Gpu("NVIDIA A100-SXM4-40GB", (8, 0), 108, 2048, 164 * _KIB, 40 * _MIB, 40_338 * _MIB),
    "a100-80gb": Gpu("NVIDIA A100-SXM4-80GB", (8, 0), 108, 2048, 164 * _KIB, 40 * _MIB, 81_053 * _MIB),
    "rtx3060": Gpu("NVIDIA GeForce RTX 3060", (8, 6), 28, 1536, 100 * _KIB, 2304 * _KIB, 11_908 * _MIB),
    "l4": Gpu("NVIDIA L4", (8, 9), 58, 1536, 100 * _KIB, 48 * _MIB, 22_491 * _MIB),
    "rtx4090": Gpu("NVIDIA GeForce RTX 4090", (8, 9), 128, 1536, 100 * _KIB, 72 * _MIB, 24_563 * _MIB),
    "h100": Gpu("NVIDIA H100 80GB HBM3", (9, 0), 132, 2048, 228 * _KIB, 50 * _MIB, 80_994 * _MIB),
    "b200": Gpu("NVIDIA B200", (10, 0), 148, 2048, 228 * _KIB, 126 * _MIB, 182_631 * _MIB),
    "rtx5080": Gpu("NVIDIA GeForce RTX 5080", (12, 0), 84, 1536, 100 * _KIB, 64 * _MIB, 15_800 * _MIB),
}


def parse_gpus(text: str) -> tuple[Gpu, int]:
    """The model and the number of them, from such words as `a100`, `RTX 4090` or `2xh100`."""
    counted = re.fullmatch(r"(?:(\d{1,3})x)?(.*)", _plain(text), re.DOTALL)
    assert counted
    count, wanted = int(counted[1] or 1), counted[2]
    gpu = next((gpu for key, gpu in GPUS.items() if wanted in (_plain(key), _plain(key).removeprefix("rtx"))), None)
    if gpu is None:
        raise DiagError(f"Unknown GPU '{text}' to simulate. {suggest(wanted, GPUS)}")
    if not 1 <= count <= MAX_SIMULATED_GPUS:
        raise DiagError(f"From 1 to {MAX_SIMULATED_GPUS} GPUs can be simulated, not {count}.")
    return gpu, count


def is_simulated(device_name: str | None) -> bool:
    return (device_name or "").endswith(SIMULATED_MARK)


def _plain(text: str) -> str:
    return re.sub(r"[\s_-]", "", text.lower())
