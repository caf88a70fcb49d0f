"""C source for the many CUDA calls that torch links to and native/ does not define."""

import re
import subprocess

from diag.recording.simulator.toolchain import Toolchain

_TORCH_LIBRARIES = ("torch_cuda", "c10_cuda", "torch_cpu", "torch_python", "caffe2_nvrtc", "torch_cuda_linalg")
_CUDA_SYMBOL = re.compile(r"__cuda|cuda[A-Z]|cu[A-Z]|cupti|cublas|cudnn|cufft|cusolver|cusparse|nccl")
# These need no device, so the real library answers them.
_LEFT_TO_THE_LIBRARY = re.compile(
    r"cuFile|cuptiGet(CallbackName|ResultString)|\w+Get(Version|Property|CudartVersion|ErrorString|ErrorName)$"
    r"|ncclGetLastError"
)
_LIBRARY_KERNEL = re.compile(
    r"cublas([SDCZHI][a-z]|Gemm|Dot)(?!t(Stream|Math|Pointer|Workspace|Sm|Matrix|Vector))(?!eate|stroy)"
    r"|cudnn(BackendExecute|BatchNormalization|Convolution|CTCLoss|Pooling|RNN|SpatialTf)"
)
# Their callers size buffers from the answers, so to succeed in silence would be worse than to refuse.
_REFUSED = re.compile(r"cusolver|cusparse|cudaIpc|cudaGraphAdd|cudaGraphConditional|cudaStreamBeginCaptureToGraph")
_NOT_SUPPORTED = {"cusolver": 9, "cusparse": 10, "cuda": 801}


def stub_source(toolchain: Toolchain) -> str:
    """Each stub is weak, so a definition in native/ takes its place."""
    lines = ['extern "C" {', "int diag_simulator_library_kernel(void** handle, const char* name);"]
    for symbol in sorted(_wanted_symbols(toolchain)):
        if _CUDA_SYMBOL.match(symbol) and not _LEFT_TO_THE_LIBRARY.match(symbol):
            lines.append(f"__attribute__((weak)) int {symbol}(void** handle) {{ return {_result(symbol)}; }}")
    return "\n".join([*lines, "}", ""])


def _result(symbol: str) -> str:
    if _REFUSED.match(symbol):
        return str(next(status for prefix, status in _NOT_SUPPORTED.items() if symbol.startswith(prefix)))
    if _LIBRARY_KERNEL.match(symbol):
        return f'diag_simulator_library_kernel(handle, "simulated_{symbol}")'
    return "0"


def _wanted_symbols(toolchain: Toolchain) -> set[str]:
    libraries = [toolchain.torch_folder / "lib" / f"lib{name}.so" for name in _TORCH_LIBRARIES]
    command = [toolchain.symbol_lister, "-D", "--undefined-only", *(str(path) for path in libraries if path.exists())]
    listing = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    symbols = set(re.findall(r"^\s+[Uw] (\w+)", listing, re.MULTILINE))
    if toolchain.triton_folder:  # Triton compiles its launcher on first use, against our libcuda
        for source in (toolchain.triton_folder / "backends" / "nvidia").glob("driver.*"):
            symbols |= set(re.findall(r"\b(cu[A-Z][A-Za-z0-9]+)\b", source.read_text()))
    return symbols
