"""Torch-TensorRT."""

import torch

from diag.recording.backends.context import Context, need_cuda, need_package
from diag.recording.backends.fixed_shapes import Runner, need_inference, replace_per_shape
from diag.recording.instruments.accelerator import uses_tf32


def require(device: torch.device, name: str) -> None:
    need_cuda(device, name)
    need_package("torch_tensorrt", name, "torch-tensorrt")


def apply(context: Context, name: str) -> None:
    import torch_tensorrt

    need_inference(context, name)

    def build(module: torch.nn.Module, examples: tuple[torch.Tensor, ...]) -> Runner:
        exported = torch.export.export(module, examples, strict=False)
        compiled = torch_tensorrt.dynamo.compile(
            exported,
            list(examples),
            use_explicit_typing=True,
            min_block_size=1,
            disable_tf32=not uses_tf32(context.device),
        )
        if not any("_run_on_acc" in part for part, _ in compiled.named_children()):
            context.no_effect(name, "no TensorRT engine was built")
        return compiled

    replace_per_shape(context, name, build)
