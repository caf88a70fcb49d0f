"""Notices the parts of a compiled graph that Inductor leaves outside its CUDA graphs."""

import re
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from diag.evidence import Location, Probe, SignalKind
from diag.recording import locations
from diag.recording.hooks.patching import wrap
from diag.recording.recorder import Recorder

_WORK = re.compile(r"\.run\(|extern_kernels\.|torch\.ops\.|aten\.|cpp_\w+\(|\.copy_\(")


def watch_partitioning(stack: ExitStack, scheduler_class: type, recorder: Recorder) -> None:
    def around(original: Callable[..., Any], scheduler: Any) -> Any:
        partitions, signatures = original(scheduler)
        with recorder.probing(Probe.GRAPH_MISSES):
            # Inductor partitions every graph, and with CUDA graphs off it calls the one partition ungraphed.
            if torch._inductor.config.triton.cudagraphs and any(node.is_gpu() for node in scheduler.nodes):
                for nodes, signature in zip(partitions, signatures, strict=True):
                    if signature.skip_cudagraph:
                        recorder.add(SignalKind.GRAPH_PARTITION, *_cause(scheduler, nodes))
        return partitions, signatures

    wrap(stack, scheduler_class, "graph_partition", around)


def _cause(scheduler: Any, nodes: list[Any]) -> tuple[Location, str]:
    """The first operation that cannot be captured. Those after it in the partition only follow from it."""
    for node in (part for fused in nodes for part in fused.get_nodes()):
        if reason := scheduler.should_partition(node):
            if not isinstance(reason, str):  # torch 2.9 answers only yes or no
                is_copy = type(node.node).__name__ == "DeviceCopy"
                reason = "cpu ops" if is_copy or not node.is_gpu() else "unsafe ops"
            return _line_of(node.node), reason
    return locations.call_site(), "below minimum size"


def _line_of(operation: Any) -> Location:
    """An operation that Inductor made itself has no origin of its own, only those of all that went into it."""
    own = operation.get_origin_node()
    for origin in [own] if own else sorted(operation.origins, reverse=True):
        at = locations.locate(locations.frames_in(origin.meta.get("stack_trace") or ""))
        if at.file:
            return at
    return locations.call_site()


def has_ungraphed_work(compiled_graph: Any) -> bool:
    """From the generated code, which a cached graph keeps: whether `call` does more than run its partitions."""
    _, partitioned, runner = (compiled_graph.source_code or "").partition("\nclass Runner")
    return bool(partitioned and _WORK.search(runner.partition("\nrunner = ")[0]))
