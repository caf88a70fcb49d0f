"""The backends' names, and how a name such as `sdpa+compile:eager` is read. Imports no torch."""

from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from diag.errors import DiagError, suggest
from diag.recording.options import check_syntax

ENTRY_POINT_GROUP = "diag.backends"


@dataclass(frozen=True)
class Backend:
    module: str
    summary: str
    executes: bool = True  # False for a change to the model, which any executor can follow
    surrounds: bool = False  # it is applied last, around whatever executes
    cuda_graphs: bool = False
    own_cuda_runtime: bool = False  # it reaches the GPU past torch, where the simulator cannot follow


BACKENDS = {
    "eager": Backend("eager", "the unmodified model"),
    "compile": Backend("torch_compile", "torch.compile; compile:NAME picks a Dynamo backend"),
    "reduce-overhead": Backend("torch_compile", "torch.compile with CUDA graphs", cuda_graphs=True),
    "max-autotune": Backend("torch_compile", "torch.compile with autotuning and CUDA graphs", cuda_graphs=True),
    "thunder": Backend("thunder_jit", "thunder.jit"),
    "thunderfx": Backend("thunder_fx", "Dynamo with Thunder as its backend"),
    "thunder-cudagraph": Backend("thunder_jit", "thunder.jit with its CUDA-graph transform"),
    "cudagraph": Backend("cudagraph", "manual CUDA-graph capture with static inputs"),
    "aoti": Backend("aoti", "AOTInductor", own_cuda_runtime=True),
    "onnxruntime": Backend("onnx_runtime", "ONNX Runtime", own_cuda_runtime=True),
    "tensorrt": Backend("tensorrt", "Torch-TensorRT", own_cuda_runtime=True),
    "eager-attention": Backend("attention", "transformers' plain attention", executes=False),
    "sdpa": Backend("attention", "transformers' scaled_dot_product_attention", executes=False),
    "autocast": Backend("autocast", "torch.autocast to bfloat16", executes=False, surrounds=True),
    "channels-last": Backend("channels_last", "the NHWC memory format", executes=False),
    "int8": Backend("quantize", "torchao int8 weights", executes=False),
    "int4": Backend("quantize", "torchao int4 weights", executes=False),
    "fp8": Backend("quantize", "torchao float8 weights", executes=False),
}
_CUSTOM = Backend("custom", "a user-defined backend", executes=False)


def entry_points() -> dict[str, metadata.EntryPoint]:
    return {entry.name: entry for entry in metadata.entry_points(group=ENTRY_POINT_GROUP)}


def parse_backend(spec: str) -> list[tuple[str, Backend]]:
    """The stages, in the order in which they are applied."""
    file, _, function = spec.rpartition(":")
    one_file = file.endswith(".py") and function.isidentifier() and Path(file).is_file()  # its path may hold a +
    stages = [(name, _look_up(name)) for name in ([spec] if one_file else map(str.strip, spec.split("+")))]
    executors = [name for name, backend in stages if backend.executes]
    if len(executors) > 1:
        raise DiagError(f"'{spec}' joins {executors[0]} and {executors[1]}, but only one of them can run the model.")
    return sorted(stages, key=lambda stage: (stage[1].surrounds, stage[1].executes))


def _look_up(name: str) -> Backend:
    if name in BACKENDS:
        return BACKENDS[name]
    if name.startswith("compile:") and name != "compile:":
        return BACKENDS["compile"]
    file, _, function = name.rpartition(":")
    if file.endswith(".py") and function.isidentifier():
        if not Path(file).is_file():
            raise DiagError(f"Backend '{name}': {file} does not exist.")
        check_syntax(Path(file))
        return _CUSTOM
    if name in entry_points():
        return _CUSTOM
    raise DiagError(f"Unknown backend '{name}'. {suggest(name, [*BACKENDS, *entry_points()])}")


def uses_cuda_graphs(spec: str) -> bool:
    """Whether torch's graph manager is asked for."""
    return any(backend.cuda_graphs or name == "compile:cudagraphs" for name, backend in parse_backend(spec))


def compile_arguments(name: str) -> dict[str, Any]:
    """torch.compile's arguments for one of its backends."""
    if name.startswith("compile:"):
        return {"backend": name.removeprefix("compile:")}
    return {} if name == "compile" else {"mode": name}
