"""ONNX Runtime, through torch's ONNX exporter."""

import os
import tempfile
from collections.abc import Sequence

import torch

from diag.errors import Unavailable
from diag.recording.backends.context import Context, need_package
from diag.recording.backends.fixed_shapes import Runner, need_inference, replace_per_shape
from diag.recording.instruments.accelerator import uses_tf32


def _provider(device: torch.device) -> str:
    return "CUDAExecutionProvider" if device.type == "cuda" else "CPUExecutionProvider"


def require(device: torch.device, name: str) -> None:
    runtime = "onnxruntime-gpu" if device.type == "cuda" else "onnxruntime"
    for module in ("onnxruntime", "onnx", "onnxscript"):
        need_package(module, name, f"onnx onnxscript {runtime}")
    import onnxruntime

    if _provider(device) not in onnxruntime.get_available_providers():
        raise Unavailable(
            f"The installed {name} has no CUDA support: pip uninstall onnxruntime, then pip install {runtime}"
        )


def apply(context: Context, name: str) -> None:
    import onnxruntime

    need_inference(context, name)
    device = context.device

    def build(module: torch.nn.Module, examples: tuple[torch.Tensor, ...]) -> Runner:
        file = os.path.join(tempfile.mkdtemp(dir=context.scratch), "model.onnx")
        input_names = [f"input_{index}" for index in range(len(examples))]
        torch.onnx.export(module, examples, file, input_names=input_names, dynamo=True, verbose=False)
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = torch.get_num_threads()
        settings.add_session_config_entry("session.force_spinning_stop", "1")  # or it slows the next backend's turn
        where = {"device_id": device.index, "use_tf32": int(uses_tf32(device))} if device.type == "cuda" else {}
        session = onnxruntime.InferenceSession(file, settings, providers=[(_provider(device), where)])
        if session.get_providers()[0] != _provider(device):
            raise Unavailable(f"{name} could not load its CUDA libraries, and would run on the CPU. See the log.")
        used = [(entry.name, input_names.index(entry.name)) for entry in session.get_inputs()]

        def run(*tensors: torch.Tensor) -> Sequence[torch.Tensor]:
            feed = {key: tensors[index].detach().cpu().numpy() for key, index in used}
            return [torch.from_numpy(output).to(device) for output in session.run(None, feed)]

        return run

    if device.type == "cuda":
        context.recorder.note("ONNX Runtime's inputs and outputs pass through host memory, and its time includes that.")
    replace_per_shape(context, name, build, opaque=True)
