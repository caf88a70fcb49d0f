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


BANDWIDTH = "bandwidth"
PEAK_NAMES = ("float64", "float32", "tf32", "float16", "bfloat16", "float8", BANDWIDTH)
Peaks = dict[str, float]  # FLOP/s by dtype, and bytes/s
# Dense TFLOP/s and GB/s, in the order of PEAK_NAMES, for the first pattern that a device's name matches.
# docs/kernels.md gives the sources. Data sheets often lead with sparse figures, which are twice these.
_PEAKS: dict[str, tuple[float | None, ...]] = {
    r"V100-(SXM|DGXS)": (7.8, 15.7, None, 125, None, None, 900),
    r"V100-PCIE": (7, 14, None, 112, None, None, 900),
    r"\bT4\b": (None, 8.1, None, 65, None, None, 320),
    r"A100-SXM4-80GB": (19.5, 19.5, 156, 312, 312, None, 2039),
    r"A100 80GB PCIe": (19.5, 19.5, 156, 312, 312, None, 1935),
    r"A100-(SXM4|PCIE)-40GB": (19.5, 19.5, 156, 312, 312, None, 1555),
    r"\bA10\b": (None, 31.2, 62.5, 125, 125, None, 600),
    r"\bL4\b": (None, 30.3, 60, 121, 121, 242.5, 300),
    r"\bL40S\b": (None, 91.6, 183, 362, 362, 733, 864),
    r"H100 PCIe": (51, 51, 378, 756, 756, 1513, 2000),
    r"H100 NVL": (60, 60, 417.5, 835.5, 835.5, 1670.5, 3900),
    r"H100 80GB HBM3": (67, 67, 494.7, 989.4, 989.4, 1978.9, 3350),
    r"\bH200$": (67, 67, 494.7, 989.4, 989.4, 1978.9, 4800),
    r"\bB200\b": (37, 75, 1125, 2250, 2250, 4500, 7700),
    r"RTX 3060$": (None, 12.7, 12.7, 25.5, 25.5, None, 360),
    r"RTX 3090$": (None, 35.6, 35.6, 71, 71, None, 936),
    r"RTX 4090$": (None, 82.6, 82.6, 165.2, 165.2, 330.3, 1008),
    r"RTX 5080$": (None, 56.3, 56.3, 112.6, 112.6, 225.1, 960),
    r"RTX 5090$": (None, 104.8, 104.8, 209.5, 209.5, 419, 1792),
    r"MI300X": (163.4, 163.4, 653.7, 1307.4, 1307.4, 2614.9, 5300),
}
_SLICE = re.compile(r"MIG|^GRID |-\d+[ABCQ]\b")  # of a card: MIG's, or a virtual GPU such as A10-4Q


def published_peaks(device_name: str | None) -> Peaks:
    """Empty for a device that is not in the table, and for a slice of one."""
    name = (device_name or "").removesuffix(SIMULATED_MARK)
    row = next((row for pattern, row in _PEAKS.items() if re.search(pattern, name) and not _SLICE.search(name)), ())
    return {key: _in_base_units(key, rate) for key, rate in zip(PEAK_NAMES, row, strict=False) if rate}


def parse_peaks(text: str | None) -> Peaks:
    """From such words as `bfloat16=989,bandwidth=3350`, in TFLOP/s and GB/s."""
    peaks = {}
    for item in filter(None, (text or "").split(",")):
        key, _, rate = map(str.strip, item.partition("="))
        if key not in PEAK_NAMES:
            raise DiagError(f"Unknown peak rate '{key}'. {suggest(key, PEAK_NAMES)}")
        if not (re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,9})?", rate) and float(rate)):
            raise DiagError(f"The peak rate {key} needs a number above zero, as in bfloat16=989,bandwidth=3350.")
        peaks[key] = _in_base_units(key, float(rate))
    return peaks


def _in_base_units(key: str, rate: float) -> float:
    return rate * (1e9 if key == BANDWIDTH else 1e12)
