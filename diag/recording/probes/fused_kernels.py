"""The operators and source lines that Inductor put into each kernel."""

import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import msgspec

from diag.recording import locations
from diag.recording.probes.inductor import generated_modules
from diag.recording.probes.patching import wrap
from diag.results import FusedKernel


class FusedKernelProbe:
    """Inductor's cache skips code generation, so what was learnt is kept beside the generated code."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack, self._is_installed = stack, False
        self._origins: list[Any] = []
        self._seen: dict[str, FusedKernel] = {}

    def install(self) -> None:
        """Call it once something is to be compiled: these imports take a second."""
        if self._is_installed:
            return
        self._is_installed = True
        from torch._inductor.codegen import cpp, triton, wrapper

        for module in (cpp, triton):
            wrap(self._stack, module, "get_fused_kernel_name", self._around_naming)
        wrap(self._stack, wrapper.PythonWrapperCodegen, "define_kernel", self._around_definition)

    def _around_naming(self, original: Callable[..., str], schedule: Any, *args: Any, **kwargs: Any) -> str:
        with suppress(AttributeError, KeyError):
            self._origins = list(sys.modules["torch._inductor.utils"].aggregate_origins(schedule))
        return original(schedule, *args, **kwargs)

    def _around_definition(self, original: Callable[..., Any], codegen: Any, *args: Any, **kwargs: Any) -> Any:
        name = str(args[0] if args else kwargs.get("kernel_name"))
        details, self._origins = [getattr(node, "meta", {}) for node in self._origins], []
        places = (locations.locate(locations.frames_in(meta.get("stack_trace") or "")) for meta in details)
        self._seen[name] = FusedKernel(
            name=name,
            operators=sorted({str(meta["original_aten"]) for meta in details if meta.get("original_aten")}),
            lines=sorted({f"{at.file}:{at.line}" if at.file else at.library or "" for at in places} - {""}),
        )
        return original(codegen, *args, **kwargs)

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
