"""diffusers: targets. A step is one whole image, and backends act on the denoiser and any ControlNet."""

import importlib
import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from diag.errors import DiagError, suggest
from diag.recording.hooks.patching import replace
from diag.recording.hooks.ranges import labelled
from diag.recording.options import PIPELINES, Options
from diag.recording.targets.hub import MODEL_FILE_HINT, loading, where_to_initialise
from diag.recording.targets.workload import Workload, seed_everything
from diag.trace import names

PROMPT = "a photograph of a lighthouse at dusk"
_CONVERSIONS = {"image-to-image": "AutoPipelineForImage2Image", "inpainting": "AutoPipelineForInpainting"}


def load_pipeline(name: str, options: Options, device: torch.device) -> Workload:
    try:
        import diffusers
    except ImportError:
        raise DiagError("diffusers: targets need the diffusers package: pip install diffusers accelerate") from None
    if options.pipeline not in (None, *PIPELINES):
        raise DiagError(f"Unknown pipeline '{options.pipeline}'. {suggest(str(options.pipeline), PIPELINES)}")
    if options.task != "forward" or options.seq_len:
        raise DiagError("--task and --seq-len do not apply to diffusers: targets.")
    dtype = getattr(torch, options.dtype or "float32")
    with loading(f"diffusers:{name}"):
        pipe = _load(diffusers, name, options, device, dtype)
    denoiser = getattr(pipe, "unet", None) or getattr(pipe, "transformer", None)
    if denoiser is None:
        raise DiagError(f"{type(pipe).__name__} has no unet or transformer to apply a backend to. {MODEL_FILE_HINT}")
    pipe.to(device, dtype).set_progress_bar_config(disable=True)
    for component in pipe.components.values():
        if isinstance(component, torch.nn.Module):
            component.eval()
    seed_everything(options.seed)
    inputs = _inputs(pipe, denoiser, options, device, dtype)

    def step(pipeline: Any, arguments: dict[str, Any]) -> Any:
        # A generator of its own gives every call the same noise, so outputs can be compared.
        return pipeline(**arguments, generator=torch.Generator().manual_seed(options.seed))[0]

    parts = [denoiser, *([pipe.controlnet] if getattr(pipe, "controlnet", None) else [])]
    workload = Workload(pipe, [inputs], step, parts=parts, hint=MODEL_FILE_HINT)
    workload.work_per_step["samples"] = options.batch_size or 1
    workload.labels.append(lambda: _component_labels(pipe))

    def count_iterations() -> dict[str, float]:
        calls: list[None] = []
        with denoiser.register_forward_pre_hook(lambda *_: calls.append(None)):
            step(pipe, inputs)
        workload.work_per_step["iterations"] = len(calls)
        return {}

    workload.measure = count_iterations
    return workload.for_inference()


def _load(diffusers: Any, name: str, options: Options, device: torch.device, dtype: torch.dtype) -> Any:
    index = diffusers.DiffusionPipeline.load_config(name)
    with where_to_initialise(options, device):
        given = _random_components(name, index) if options.random_weights else {}
    pipe = diffusers.DiffusionPipeline.from_pretrained(
        name, torch_dtype=dtype, trust_remote_code=options.trust_remote_code, **given
    )
    if options.controlnet:
        kind = diffusers.ControlNetModel
        if options.random_weights:
            controlnet = kind.from_config(kind.load_config(options.controlnet))
        else:
            controlnet = kind.from_pretrained(options.controlnet, torch_dtype=dtype)
        pipe = diffusers.AutoPipelineForText2Image.from_pipe(pipe, controlnet=controlnet)
    if options.pipeline in _CONVERSIONS:
        pipe = getattr(diffusers, _CONVERSIONS[options.pipeline]).from_pipe(pipe)
    elif options.pipeline == "text-to-image":
        pipe = diffusers.AutoPipelineForText2Image.from_pipe(pipe)
    elif options.pipeline == "controlnet" and not getattr(pipe, "controlnet", None):
        raise DiagError(f"{name} has no ControlNet. Name one with --controlnet.")
    elif options.pipeline == "if" and not type(pipe).__name__.startswith("IF"):
        raise DiagError(f"{name} is a {type(pipe).__name__}, not a DeepFloyd IF pipeline.")
    return pipe


def _random_components(name: str, index: dict[str, Any]) -> dict[str, Any]:
    """Components that are handed over are not downloaded."""
    components: dict[str, Any] = {}
    for key, entry in index.items():
        if key == "safety_checker":
            components[key] = None
        elif isinstance(entry, list) and entry[0] in ("diffusers", "transformers"):
            kind = getattr(importlib.import_module(entry[0]), entry[1])
            if issubclass(kind, torch.nn.Module) and entry[0] == "diffusers":
                components[key] = kind.from_config(kind.load_config(name, subfolder=key))
            elif issubclass(kind, torch.nn.Module):
                components[key] = kind(kind.config_class.from_pretrained(name, subfolder=key))
    return components


def _inputs(pipe: Any, denoiser: Any, options: Options, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    takes, batch = inspect.signature(pipe.__call__).parameters, options.batch_size or 1
    native = getattr(pipe, "default_sample_size", None) or denoiser.config.sample_size
    side = options.image_size or native * getattr(pipe, "vae_scale_factor", 1)
    mask = torch.zeros(batch, 1, side, side, device=device, dtype=dtype)
    mask[..., : side // 2] = 1
    image = torch.rand(batch, 3, side, side).to(device, dtype)
    offered = {
        "prompt": [PROMPT] * batch,
        "image": image,
        "control_image": image,
        "mask_image": mask,
        "height": side,
        "width": side,
        "num_inference_steps": options.inference_steps,
        "output_type": "pt",
        "clean_caption": False,
    }
    if "prompt" not in takes:
        offered["batch_size"] = batch
    return {key: value for key, value in offered.items() if key in takes}


@contextmanager
def _component_labels(pipe: Any) -> Iterator[None]:
    with ExitStack() as stack:
        for name, component in pipe.components.items():
            methods = ("encode", "decode") if name == "vae" else ("step",) if name == "scheduler" else ("forward",)
            for method in methods:
                if hasattr(component, method):
                    replace(
                        stack, component, method, labelled(getattr(component, method), names.COMPONENT_PREFIX + name)
                    )
        yield
