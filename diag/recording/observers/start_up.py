"""Splits the time before the steady steps. Compiling is timed exactly, and the rest by samples of the stack."""

import re
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from types import CodeType

import torch

from diag.evidence import Probe, RepeatedBlock, StartUpLog
from diag.recording.hooks.imports import ImportClock
from diag.recording.hooks.patching import watch_calls
from diag.recording.hooks.threads import in_background
from diag.recording.observers.compile_stages import CompileStages
from diag.recording.observers.other_threads import stack_of
from diag.recording.recorder import Recorder

_SAMPLE_EVERY_S, _SHARE_OF_ELAPSED = 0.01, 0.003  # a long start-up is sampled less and less often
_STAGES = {
    "imports": r"^<frozen importlib\._bootstrap",
    "first_batch": r"torch/utils/data/dataloader\.py:",
    "thunder": r"/thunder/",
    "model": r"torch/nn/init\.py:|torch/nn/modules/\w+\.py:(__init__|_apply|load_state_dict)$"
    r"|torch/(jit/_)?serialization\.py:load$|/safetensors/|:(from_pretrained|load_weights|load_model)$",
}


class StartUpWatch:
    """It has a thread only from the first parameter or call of a model on, so a process with no model gets none."""

    def __init__(
        self, recorder: Recorder, stack: ExitStack, compiling: list[CodeType], is_capturing: Callable[[], bool]
    ) -> None:
        self._recorder, self._compiling, self._is_capturing = recorder, compiling, is_capturing
        self._hooks = stack.enter_context(ExitStack())
        self._compiler: CompileStages | None = None
        self._imports: ImportClock | None = None
        self._sampled_us, self._first_call_us = Counter[str](), dict[str, float]()
        self._constructors: set[CodeType] = set()
        self._sampler = self._hooks.enter_context(ExitStack())
        self._thread: int | None = None
        self._began_s = self._sampled_s = 0.0
        self._first_call_s: float | None = None
        self._elapsed_us: float | None = None  # where diag makes the calls, with pauses between them
        self.has_model = False

    def begin(self, age_s: float, imports: ImportClock | None) -> None:
        """`age_s` is how long the process has run. With no clock of its imports, it has done nothing else."""
        self._began_s, self._imports = time.perf_counter() - age_s, imports
        self._compiler = CompileStages(self._recorder, self._hooks, self._compiling)
        if imports is None:
            self._sampled_us["imports"] = self._elapsed_us = age_s * 1e6  # type: ignore[assignment]
        else:
            self._hooks.callback(imports.stop)
            on_error = self._recorder.on_error(Probe.START_UP)
            watch_calls(self._hooks, torch.nn.Module, "register_parameter", self._on_parameter, on_error)

    def on_model_call(self) -> None:
        if self._compiler and self._first_call_s is None:
            self._first_call_s = time.perf_counter()
            self._sample_this_thread()

    @contextmanager
    def part(self, name: str) -> Iterator[None]:
        """A stretch that diag runs itself. What no stage explains in it goes to the stage `name`."""
        before_us, began_s = self._stages_us(), time.perf_counter()
        try:
            with self._sampler:
                self._sample_this_thread()
                yield
        finally:
            self._thread, spent_us = None, (time.perf_counter() - began_s) * 1e6
            self._sampled_us.update({name: max(spent_us - (self._stages_us() - before_us).total(), 0)})
            self._elapsed_us = (self._elapsed_us or 0) + spent_us
            if name == "first_steps":
                self._first_call_us = dict(self._stages_us() - before_us)

    def finish(self, compiled_models: list[torch.nn.Module]) -> None:
        compiler, evidence = self._compiler, self._recorder.evidence
        if compiler is None:
            return
        with self._recorder.probing(Probe.START_UP), self._hooks:
            self._sampler.close()
            stages_us, self._compiler = self._with_the_rest(self._stages_us()), None
            evidence.start_up = StartUpLog(
                stages_us=stages_us,
                first_call_stages_us=self._first_call_us,
                functions=sorted(compiler.functions.values(), key=lambda function: -function.total_us),
                repeated_block=_repeated_block(compiled_models[0]) if len(compiled_models) == 1 else None,
                cache_is_temporary=bool(compiler.functions) and compiler.cache_is_temporary(),
            )

    def _stages_us(self) -> Counter[str]:
        imports_us = Counter({"imports": self._imports.seconds * 1e6 if self._imports else 0})
        return self._sampled_us + imports_us + (self._compiler.stages_us if self._compiler else Counter())

    def _with_the_rest(self, stages_us: Counter[str]) -> dict[str, float]:
        if self._elapsed_us is not None:
            return dict(stages_us)
        return {**stages_us, "other": max((time.perf_counter() - self._began_s) * 1e6 - stages_us.total(), 0)}

    def _on_parameter(self, *args: object, **kwargs: object) -> None:
        self.has_model = True
        self._sample_this_thread()
        codes = [frame.f_code for frame, _ in traceback.walk_stack(sys._getframe(1))]
        while codes and codes[0].co_name != "__init__":
            del codes[0]
        for code in codes:  # the constructors that lead straight here are the model's
            if code.co_name not in ("__init__", "<listcomp>", "<genexpr>"):
                break
            self._constructors.add(code)

    def _sample_this_thread(self) -> None:
        was_sampling, self._thread = self._thread is not None, threading.get_ident()
        if not was_sampling:
            if self._imports:
                self._imports.stop()
            self._sampled_s = time.perf_counter()
            on_error = self._recorder.on_error(Probe.START_UP)
            self._sampler.enter_context(in_background(self._look, _SAMPLE_EVERY_S, on_error))

    def _look(self) -> float:
        before_s, self._sampled_s = self._sampled_s, time.perf_counter()
        if self._compiler and not self._compiler.is_compiling() and (stage := self._stage_now()):
            self._sampled_us.update({stage: (self._sampled_s - before_s) * 1e6})
        return max(_SAMPLE_EVERY_S, _SHARE_OF_ELAPSED * (self._sampled_s - self._began_s))

    def _stage_now(self) -> str | None:
        if self._is_capturing():
            return "graph_capture"
        codes = (code for code, _ in stack_of(self._thread or 0))
        stages = ("model" if code in self._constructors else _stage_of(code) for code in codes)
        return next(filter(None, stages), None if self._first_call_s is None else "first_steps")


@lru_cache(maxsize=4096)
def _stage_of(code: CodeType) -> str | None:
    place = f"{code.co_filename}:{code.co_name}"
    return next((stage for stage, pattern in _STAGES.items() if re.search(pattern, place)), None)


def _repeated_block(model: torch.nn.Module) -> RepeatedBlock | None:
    """The siblings of one class that hold the most parameters. A block is itself made of layers."""

    def size(module: torch.nn.Module) -> int:
        return sum(parameter.numel() for parameter in module.parameters() if not torch.nn.parameter.is_lazy(parameter))

    found, whole = [], size(model)
    for path, container in model.named_modules():
        blocks = [child for child in container.children() if next(child.children(), None) is not None]
        kinds: Mapping[type, int] = Counter(map(type, blocks))
        if whole and len(kinds) == 1 and len(blocks) == len(list(container.children())) > 1:
            share = min(sum(map(size, blocks)) / whole, 1)
            kind, is_torchs = type(blocks[0]).__name__, type(blocks[0]).forward.__module__.startswith("torch.nn.")
            found.append(RepeatedBlock(type=kind, count=len(blocks), container=path, share=share, is_torchs=is_torchs))
    return max(found, key=lambda block: block.share * block.count, default=None)
