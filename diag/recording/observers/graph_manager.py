"""Watches torch's CUDA-graph manager: the state of every call, and the reason for each miss."""

import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from diag.evidence import GraphCalls, Phase, Probe, Signal, SignalKind
from diag.privacy import quoted
from diag.recording import locations
from diag.recording.hooks.imports import when_imported
from diag.recording.hooks.patching import listen, wrap
from diag.recording.observers.partitions import has_ungraphed_work, watch_partitioning
from diag.recording.recorder import Recorder

_STATES = {"run_eager": "warm-up", "record_function": "recording", "execute_node": "replay"}
_STATIC_INPUT_MOVED = "StaticInputIdxMismatch"
_MISMATCHES = {
    _STATIC_INPUT_MOVED: "a parameter's or buffer's address changed",
    "CudagraphManagedIdxMismatch": "an input produced by an earlier graph changed its address",
    "ExpectedDeadIndicesBeforeGraphMismatch": "an earlier output lives longer than when the graph was recorded",
}
_LOGGERS = ("cudagraph_utils.__cudagraphs", "cudagraph_utils.__perf_hints", "utils.__perf_hints")


@dataclass
class _Call:
    region: str
    states: list[str] = field(default_factory=list)
    mismatch: str | None = None
    pending: bool = False


class GraphManagerProbe:
    def __init__(self, recorder: Recorder, stack: ExitStack) -> None:
        self.recorder = recorder
        self.reached_manager = False
        self._regions: dict[object, GraphCalls] = {}
        self._misses: dict[int, tuple[Signal, int]] = {}
        self._this_thread = threading.local()
        self._partly_graphed = False
        with recorder.probing(Probe.GRAPH_MISSES):
            for name in _LOGGERS:
                listen(stack, f"torch._inductor.{name}", self._on_skip)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Never around timed steps."""
        installs = {
            "cudagraph_trees": self._watch_manager,
            "output_code": lambda stack, module: wrap(stack, module.CompiledFxGraph, "__call__", self._around_graph),
            "scheduler": lambda stack, module: watch_partitioning(stack, module.Scheduler, self.recorder),
        }
        with ExitStack() as stack:
            for name, install in installs.items():
                module = f"torch._inductor.{name}"
                when_imported(stack, module, partial(self._install, install, stack, module))
            yield

    def _install(self, install: Callable[[ExitStack, Any], None], stack: ExitStack, module: str) -> None:
        with self.recorder.probing(Probe.GRAPH_MISSES):
            install(stack, sys.modules[module])

    def _watch_manager(self, stack: ExitStack, trees: Any) -> None:
        for method, state in _STATES.items():
            wrap(stack, trees.CUDAGraphTreeManager, method, partial(self._around_state, state))
        wrap(stack, trees.CUDAGraphTreeManager, "_run", self._around_run)
        wrap(stack, trees.CUDAGraphNode, "check_invariants", self._around_check)

    @property
    def _call(self) -> _Call | None:
        """Each thread has its own: autograd's runs the backward graphs."""
        return getattr(self._this_thread, "call", None)

    def _around_graph(self, original: Callable[..., Any], graph: Any, *args: Any) -> Any:
        with self._counting(id(graph), str(getattr(graph, "_fx_graph_cache_key", None) or "unnamed")[:8]):
            outputs = original(graph, *args)
            with self.recorder.probing(Probe.GRAPH_MISSES):
                assert self._call
                if self._call.states and has_ungraphed_work(graph):
                    self._call.states.append("ungraphed")
                    self._partly_graphed = True
            return outputs

    @contextmanager
    def _counting(self, key: object, name: str) -> Iterator[None]:
        outer, call = self._call, _Call(name)
        self._this_thread.call = call
        try:
            yield
        finally:
            self._this_thread.call = outer
        with self.recorder.probing(Probe.GRAPH_MISSES):
            self._count(key, call)

    def _around_run(self, original: Callable[..., Any], manager: Any, inputs: Any, function: Any) -> Any:
        self.reached_manager = True
        # backend="cudagraphs" reaches the manager without an Inductor graph around it.
        with ExitStack() if self._call else self._counting(function, "unnamed"):
            with self.recorder.probing(Probe.GRAPH_MISSES):
                assert self._call
                backward = manager.id_to_mode[function].name == "BACKWARD"
                self._call.region = (
                    f"{getattr(manager, 'compile_id', None) or function.id}{' backward' if backward else ''}"
                )
                blocked = manager.in_new_torch_compile_invocation() and not manager.can_start_new_generation()
                self._call.pending |= blocked and not backward
            return original(manager, inputs, function)

    def _around_state(self, state: str, original: Callable[..., Any], *args: Any) -> Any:
        if self._call:
            self._call.states.append(state)
        return original(*args)

    def _around_check(self, original: Callable[..., Any], *args: Any) -> Any:
        outcome = original(*args)
        with self.recorder.probing(Probe.GRAPH_MISSES):
            if self._call and outcome[0].name != "SUCCESS":
                self._call.mismatch = outcome[0].name
        return outcome

    def _count(self, key: object, call: _Call) -> None:
        if key not in self._regions:
            self._regions[key] = GraphCalls(region=call.region, at=locations.call_site())
        region, steady = self._regions[key], self.recorder.phase == Phase.OBSERVED
        for state in call.states or ["ungraphed"]:
            for counts in (region.calls, region.steady_calls) if steady else (region.calls,):
                counts[state] = counts.get(state, 0) + 1
            if not steady or state in ("replay", "ungraphed"):
                continue
            reason = _MISMATCHES.get(call.mismatch or "", call.mismatch) or (
                "the backward pass of an earlier output has not run yet" if call.pending else None
            )
            if reason:
                moved = call.mismatch == _STATIC_INPUT_MOVED
                kind = SignalKind.RERECORD if call.mismatch else SignalKind.PENDING_BACKWARD
                signal = self.recorder.add(kind, region.at, reason if call.mismatch else "", static_input_moved=moved)
                self._misses[id(signal)] = (signal, signal.count)
            reason = reason or "a new shape or order of calls"
            if reason not in region.reasons:
                region.reasons.append(reason)

    def _on_skip(self, message: str) -> None:
        with self.recorder.probing(Probe.GRAPH_MISSES):
            head, _, found_from = message.partition("Found from")
            at = (
                locations.locate(locations.frames_in(found_from))
                if locations.frames_in(found_from)
                else locations.call_site()
            )
            if sizes := re.search(r"observed (\d+) distinct sizes", head):
                self.recorder.add(SignalKind.MANY_SHAPES, at, f"{sizes[1]} shapes so far")
            elif re.match(r"skipping cudagraph|disabling cudagraph", head, re.IGNORECASE):
                reason = re.sub(r"skipping cudagraphs? due to ", "", head).strip(" .\n")
                self.recorder.add(SignalKind.GRAPH_SKIP, at, quoted(reason, 200))

    def report(self, on_gpu: bool, expected: bool) -> None:
        evidence = self.recorder.evidence
        if not (on_gpu or self.reached_manager):  # on a CPU every graph is skipped, through no fault of the model
            evidence.compiler.signals[:] = [
                signal for signal in evidence.compiler.signals if signal.kind != SignalKind.GRAPH_SKIP
            ]
            return
        skips = self.recorder.saw(SignalKind.GRAPH_SKIP)
        partitions = self.recorder.saw(SignalKind.GRAPH_PARTITION)
        if expected or skips or self.reached_manager:
            evidence.graphs.graph_calls = list(self._regions.values())
        for region in evidence.graphs.graph_calls:
            if "ungraphed" in region.steady_calls:
                region.reasons += [signal.text for signal in (*skips, *partitions)]
        for signal, misses in self._misses.values():
            signal.per_step = misses / max(evidence.graphs.observed_steps, 1)
        if self._partly_graphed and not partitions:
            self.recorder.add(
                SignalKind.GRAPH_PARTITION,
                text="the compile cache does not store the reason; run with an empty cache to see it",
            )
        is_unexplained = expected and not (skips or partitions) and "torch._dynamo" in sys.modules
        if is_unexplained and torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]:
            why = "torch counted a skipped CUDA graph, but diag did not recognise torch's log message"
            self.recorder.blind(Probe.GRAPH_MISSES, why)


def compile_with_graphs(stack: ExitStack) -> None:
    """Makes every torch.compile that would use Inductor ask for CUDA graphs, the user's own calls included."""

    def around(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("backend") in ("inductor", None):
            options = (kwargs.get("options") or {}) | {"triton.cudagraphs": True}
            kwargs = kwargs | {"mode": None, "options": options}
        return original(*args, **kwargs)

    wrap(stack, torch, "compile", around)
