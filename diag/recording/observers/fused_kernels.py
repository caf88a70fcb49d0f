"""The operators and source lines that Inductor put into each kernel."""

import sys
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from diag.evidence import Probe
from diag.recording import locations
from diag.recording.hooks.imports import when_imported
from diag.recording.hooks.patching import watch_calls
from diag.recording.observers.inductor import generated_modules
from diag.recording.recorder import Recorder
from diag.results import FusedKernel


class FusedKernelProbe:
    """Inductor's cache skips code generation, so what was learnt is kept beside the generated code."""

    def __init__(self, recorder: Recorder, stack: ExitStack) -> None:
        self._recorder, self._stack = recorder, stack
        self._origins: list[Any] = []
        self._seen: dict[str, FusedKernel] = {}
        for name in ("cpp", "triton", "wrapper"):
            module = f"torch._inductor.codegen.{name}"
            when_imported(stack, module, partial(self._install, module))

    def _install(self, name: str) -> None:
        module, on_error = sys.modules[name], self._recorder.on_error(Probe.FUSED_KERNELS)
        with self._recorder.probing(Probe.FUSED_KERNELS):
            if name.endswith("wrapper"):
                watch_calls(self._stack, module.PythonWrapperCodegen, "define_kernel", self._on_definition, on_error)
            else:
                watch_calls(self._stack, module, "get_fused_kernel_name", self._on_naming, on_error)

    def _on_naming(self, schedule: Any, *args: Any, **kwargs: Any) -> None:
        with suppress(AttributeError, KeyError):
            self._origins = list(sys.modules["torch._inductor.utils"].aggregate_origins(schedule))

    def _on_definition(self, codegen: Any, *args: Any, **kwargs: Any) -> None:
        name = str(args[0] if args else kwargs.get("kernel_name"))
        details, self._origins = [getattr(node, "meta", {}) for node in self._origins], []
        places = (locations.locate(locations.frames_in(meta.get("stack_trace") or "")) for meta in details)
        self._seen[name] = FusedKernel(
            name=name,
            operators=sorted({str(meta["original_aten"]) for meta in details if meta.get("original_aten")}),
            lines=sorted({f"{at.file}:{at.line}" if at.file else at.library or "" for at in places} - {""}),
        )

    def kernels(self) -> dict[str, FusedKernel]:
        found = {}
        for module in generated_modules():
            kept, own = Path(f"{module.__file__}.diag.json"), [name for name in vars(module) if "_fused_" in name]
            known = {name: self._seen[name] for name in own if name in self._seen}
            with suppress(OSError, msgspec.DecodeError):
                if known:
                    kept.write_bytes(msgspec.json.encode(known))
                else:
                    known = msgspec.json.decode(kept.read_bytes(), type=dict[str, FusedKernel])
            for name in own:
                found[name] = msgspec.structs.replace(known.get(name, FusedKernel(name=name)), file=module.__file__)
        return found
