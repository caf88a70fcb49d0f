"""thunder.jit, with or without its CUDA-graph transform."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from diag.errors import Unavailable
from diag.evidence import Probe
from diag.recording.backends.context import (
    GRAPHS_WITHOUT_A_GPU,
    Context,
    Forward,
    like_forward,
    need_cuda,
    need_package,
    twin,
)
from diag.recording.hooks import thunder_repairs
from diag.recording.observers import thunder_state


def require(device: torch.device, name: str) -> None:
    need_package("thunder", name, "lightning-thunder")
    if name == "thunder-cudagraph":
        need_cuda(device, name, GRAPHS_WITHOUT_A_GPU)


def import_or_explain(repairs: list[str]) -> Any:
    try:
        return thunder_repairs.import_thunder(repairs)
    except Exception as error:
        raise Unavailable(
            f"Thunder does not import with torch {torch.__version__} ({type(error).__name__}: {error}). "
            "Install a release of lightning-thunder that supports this torch."
        ) from None


def load_thunder(context: Context) -> Any:
    evidence = context.recorder.evidence
    thunder = import_or_explain(evidence.repairs)
    if context.device.type == "cuda" and (warning := nvfuser_warning(thunder, evidence.repairs)):
        evidence.warnings.insert(0, warning)
    for module in context.workload.modules():
        thunder_repairs.repair_fast_path(module, evidence.repairs)
    return thunder


def nvfuser_warning(thunder: Any, repairs: list[str]) -> str | None:
    why = thunder_repairs.mend_nvfuser(thunder, repairs)
    return why and (
        f"Thunder is running without its main fusion executor. {why} NVIDIA builds nvFuser only for some releases "
        "of torch and CUDA: see https://github.com/NVIDIA/Fuser."
    )


def observe(context: Context, name: str, jitted: Callable[[], list[Any]]) -> None:
    recorder, evidence = context.recorder, context.recorder.evidence

    def labels() -> AbstractContextManager[None]:
        with recorder.probing(Probe.THUNDER_PROLOGUE):
            thunder_state.describe_prologues(jitted())  # fails here, and not in a step, on an unknown layout
            return thunder_state.stage_labels(jitted())
        return nullcontext()

    def report() -> None:
        with recorder.probing(Probe.THUNDER_PROLOGUE):
            evidence.compiler.guards = thunder_state.describe_prologues(jitted())
            evidence.environment["thunder executors"] = thunder_state.executors(jitted())
            if evidence.compiler.guards is None:
                context.no_effect(name, "Thunder compiled nothing")

    context.workload.labels.append(labels)
    context.afterwards.append(report)


def apply(context: Context, name: str) -> None:
    thunder, jitted, transforms = load_thunder(context), [], []

    def build(model: Any) -> Forward:
        thunder_repairs.repair_for_jit(model, context.workload.generates, context.recorder.evidence.repairs)
        own = []
        if name == "thunder-cudagraph":
            from thunder.transforms.cudagraph import CUDAGraphTransform

            own.append(CUDAGraphTransform())
        transforms.extend(own)
        jitted.append(thunder.jit(twin(model), transforms=own))
        with context.recorder.probing(Probe.THUNDER_MISSES):
            thunder_state.watch_misses(jitted[-1], context.recorder, "forward")
        return like_forward(model, getattr(jitted[-1], "forward", jitted[-1]))

    def prove_graphs() -> None:
        if transforms and not any(transform.cuda_graph_runner.cuda_graph_cache for transform in transforms):
            context.no_effect(name, "no CUDA graph was built")

    if context.workload.generates:
        context.failure_hint = "thunder.jit cannot trace transformers' KV caches. Use thunderfx to generate."
    context.recorder.evidence.compiler.thunder_prologue = True
    context.replace_forward(build)
    observe(context, name, lambda: jitted)
    context.afterwards.append(prove_graphs)
