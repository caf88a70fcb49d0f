"""All the probes of one process, installed before the user's code compiles anything."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import CodeType
from typing import Any

import psutil
import torch

from diag.evidence import Probe
from diag.recording.probes.autocast import watch_autocast
from diag.recording.probes.dynamo import DynamoProbe
from diag.recording.probes.fused_kernels import FusedKernelProbe
from diag.recording.probes.graph_manager import GraphManagerProbe
from diag.recording.probes.inductor import cpp_kernel_labels
from diag.recording.probes.lines import line_ranges
from diag.recording.probes.loaders import LoaderProbe
from diag.recording.probes.patching import replace, wrap
from diag.recording.probes.settings import watch_settings
from diag.recording.probes.wrappers import WrapperProbe
from diag.recording.recorder import Recorder


class Probes:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.stack = ExitStack()
        self._ran_eagerly: set[CodeType] = set()
        before = psutil.Process().memory_info().rss
        self._dynamo = DynamoProbe(recorder, self.stack)
        self._warn_of_autocast = watch_autocast(self.stack, recorder)
        self.wrappers = WrapperProbe(recorder, self.stack)
        self.graphs = GraphManagerProbe(recorder, self.stack)
        self._fused = FusedKernelProbe(self.stack)
        with recorder.probing(Probe.FUSED_KERNELS):
            wrap(self.stack, torch._TorchCompileInductorWrapper, "__call__", self._around_inductor)
        self.loaders = LoaderProbe(self.stack)
        watch_settings(self.stack, recorder.evidence.set_at)
        self.imported_bytes = psutil.Process().memory_info().rss - before

    def _around_inductor(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self.recorder.probing(Probe.FUSED_KERNELS):
            self._fused.install()
        return original(*args, **kwargs)

    def describe_kernels(self) -> None:
        with self.recorder.probing(Probe.FUSED_KERNELS):
            self.recorder.evidence.fused_kernels = self._fused.kernels()

    def watching_graphs(self, on_gpu: bool) -> AbstractContextManager[None]:
        """Importing the manager takes a second, which a CPU run need not pay."""
        return self.graphs.watching() if on_gpu or "torch._inductor.cudagraph_trees" in sys.modules else nullcontext()

    @contextmanager
    def labels(self, with_lines: bool) -> Iterator[None]:
        with ExitStack() as stack:
            with self.recorder.probing(Probe.CPP_KERNELS):
                stack.enter_context(cpp_kernel_labels())
            if with_lines:
                with self.recorder.probing(Probe.SOURCE_LINES):
                    stack.enter_context(line_ranges(self.recorder.evidence.sources, self._ran_eagerly))
            yield

    @contextmanager
    def lines_without_compiler(self, validates_args: bool) -> Iterator[None]:
        with ExitStack() as stack, torch.compiler.set_stance("force_eager"):
            replace(stack, torch.distributions.Distribution, "_validate_args", validates_args)
            with line_ranges(self.recorder.evidence.sources, set()):
                yield

    def report(self) -> None:
        evidence = self.recorder.evidence
        self._dynamo.cross_check()
        if evidence.host_log:
            evidence.host_log.loaders = self.loaders.in_use
        if not evidence.on_gpu:
            self._warn_of_autocast()
        with self.recorder.probing(Probe.UNUSED_WRAPPERS):
            self.wrappers.report(self._ran_eagerly)
        with self.recorder.probing(Probe.GRAPH_MISSES):
            self.graphs.report(evidence.on_gpu, evidence.asked_for_graphs)

    def close(self) -> None:
        self.stack.close()
