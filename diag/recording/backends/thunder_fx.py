"""thunderfx: Dynamo captures the graphs, and Thunder compiles what it supports of them."""

import torch

from diag.evidence import Probe
from diag.recording.backends.context import Context, need_package
from diag.recording.backends.thunder_jit import load_thunder, observe
from diag.recording.backends.torch_compile import compile_forward
from diag.recording.hooks import thunder_repairs
from diag.recording.observers import thunder_state


def require(device: torch.device, name: str) -> None:
    need_package("thunder", name, "lightning-thunder")


def apply(context: Context, name: str) -> None:
    load_thunder(context)
    from thunder.dynamo import ThunderCompiler

    recorder, backend = context.recorder, ThunderCompiler()
    thunder_repairs.repair_for_fx(recorder.evidence.repairs)
    compile_forward(context, name, backend=backend, **context.compile_arguments)
    observe(context, name, lambda: thunder_state.fx_functions(backend))

    def report() -> None:
        recorder.evidence.compiler.guards = "Dynamo's guards and Thunder's prologues run on each call"
        with recorder.probing(Probe.THUNDER_SPLITS):
            thunder_state.report_splits(backend, recorder)

    context.afterwards.append(report)
