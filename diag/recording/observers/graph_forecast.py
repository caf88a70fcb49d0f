"""Predicts CUDA-graph faults without a GPU.

A Dynamo backend runs AOTAutograd's graphs as they are, so no kernel is compiled, and applies the rules of torch's
graph manager to what it sees.
"""

import ast
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from diag.evidence import Location, Phase, Probe, SignalKind
from diag.recording import locations
from diag.recording.hooks.patching import wrap
from diag.recording.observers.overwrites import OverwriteWatch, storages
from diag.recording.recorder import Recorder

MAX_SHAPES = 8  # torch warns from the ninth
_REPLACED_BACKENDS = ("inductor", "cudagraphs", None)


@dataclass
class _Graph:
    static: list[int] = field(default_factory=list)
    mutated: dict[int, Location] = field(default_factory=dict)
    shapes: set[tuple[int, ...]] = field(default_factory=set)
    addresses: set[tuple[int, ...]] = field(default_factory=set)
    at: Location | None = None


class GraphForecast:
    def __init__(self, recorder: Recorder, stack: ExitStack) -> None:
        self.recorder = recorder
        self.overwrites = OverwriteWatch(lambda at, text: self._predict(SignalKind.OUTPUT_OVERWRITTEN, at, text))
        self._graphs: list[_Graph] = []
        self._outputs: set[StorageWeakRef] = set()  # of the calls since the last generation began
        self._generation: int | None = None
        self._pending = self._new_step = False
        self._pending_steps = 0
        self._found: dict[tuple[SignalKind, Location], str] = {}
        wrap(stack, torch, "compile", self._around_compile)

    def _around_compile(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("backend") in _REPLACED_BACKENDS:
            kwargs = {key: value for key, value in kwargs.items() if key not in ("mode", "options")}
            kwargs["backend"] = self._backend
        return original(*args, **kwargs)

    def begin_step(self) -> None:
        self._new_step = True

    def report(self) -> None:
        for graph in self._graphs:
            if len(graph.shapes) > MAX_SHAPES:
                self._predict(SignalKind.MANY_SHAPES, graph.at, f"{len(graph.shapes)} shapes")
        for (kind, at), text in self._found.items():
            self.recorder.add(kind, at, text, predicted=True, static_input_moved=kind == SignalKind.RERECORD)

    def _predict(self, kind: SignalKind, at: Location | None, text: str = "") -> None:
        self._found.setdefault((kind, at or Location()), text)

    def _backend(self, module: torch.fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
        from torch._dynamo.backends.common import aot_autograd

        with self.recorder.probing(Probe.GRAPH_HAZARDS):
            for node in module.graph.nodes:
                if _names_the_cpu(node) or _is_made_on_cpu_and_moved(node):
                    self._predict(SignalKind.CPU_TENSOR, _node_at(node))
        compiled = aot_autograd(
            fw_compiler=lambda graph, _: self._forward(graph, needs_backward=True),
            inference_compiler=lambda graph, _: self._forward(graph, needs_backward=False),
            bw_compiler=lambda graph, _: self._backward(graph),
            keep_inference_input_mutations=True,
        )(module, example_inputs)

        def run(*inputs: Any) -> Any:
            outputs = compiled(*inputs)
            self.overwrites.made(storages(outputs) - storages(inputs))
            return outputs

        return run

    def _forward(self, module: torch.fx.GraphModule, needs_backward: bool) -> Callable[[list[Any]], Any]:
        graph = _Graph()
        self._graphs.append(graph)
        with self.recorder.probing(Probe.GRAPH_HAZARDS):
            self._inspect(module, graph)

        def run(inputs: list[Any]) -> Any:
            with self.recorder.probing(Probe.GRAPH_HAZARDS):
                self._before_call(graph, inputs)
            outputs = module(*inputs)
            self._outputs |= storages(outputs) - storages(inputs)
            self._pending |= needs_backward
            return outputs

        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    def _backward(self, module: torch.fx.GraphModule) -> Callable[[list[Any]], Any]:
        def run(inputs: list[Any]) -> Any:
            self._pending, self._pending_steps = False, 0
            gradients = module(*inputs)
            self.overwrites.made_gradients(storages(gradients) - storages(inputs))
            return gradients

        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    def _inspect(self, module: torch.fx.GraphModule, graph: _Graph) -> None:
        from torch._inductor.utils import get_first_incompatible_cudagraph_node

        graph.static = list(torch._guards.TracingContext.get().fw_metadata.static_input_indices)
        placeholders = module.graph.find_nodes(op="placeholder")
        for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
            if node.args[0] in placeholders and (index := placeholders.index(node.args[0])) not in graph.static:
                graph.mutated[index] = _node_at(node.args[1])
        found = get_first_incompatible_cudagraph_node(module) or next(
            filter(_indexes_by_mask, module.graph.nodes), None
        )
        if found is not None:
            self._predict(SignalKind.INCOMPATIBLE_OP, _node_at(found), str(found.target))

    def _before_call(self, graph: _Graph, inputs: list[Any]) -> None:
        from torch._dynamo.mutation_guard import GenerationTracker
        from torch._inductor.cudagraph_trees import MarkStepBox

        graph.at = graph.at or locations.call_site()
        self._outputs = {output for output in self._outputs if not output.expired()}
        marked = MarkStepBox.mark_step_counter
        generation = marked or GenerationTracker.generation
        if generation != self._generation and (marked or not self._pending):
            self._outputs.clear()
            self.overwrites.new_generation(storages(inputs))
        elif self._new_step and self._pending and self._outputs:
            self._pending_steps += 1
            if self._pending_steps > 1:
                self._predict(SignalKind.PENDING_BACKWARD, graph.at)
        self._generation, self._new_step = generation, False

        for index, at in graph.mutated.items():
            if not storages([inputs[index]]) <= self._outputs:  # a graph may change what an earlier one made
                self._predict(SignalKind.MUTATED_INPUT, at)
        graph.shapes.add(tuple(value for value in inputs if isinstance(value, int)))
        addresses = tuple(inputs[index].data_ptr() for index in graph.static if type(inputs[index]) in _PLAIN)
        if graph.addresses and addresses not in graph.addresses and self.recorder.phase == Phase.OBSERVED:
            self._predict(SignalKind.RERECORD, graph.at, "a parameter's or buffer's address changed")
        graph.addresses.add(addresses)


_FACTORIES = (torch.arange, torch.linspace, torch.zeros, torch.ones, torch.full, torch.eye, torch.rand, torch.randn)
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def _node_at(node: Any) -> Location:
    return locations.locate([*locations.users_stack(), *locations.frames_in(node.meta.get("stack_trace") or "")])


def _names_the_cpu(node: Any) -> bool:
    """In so many words, on its own line. A variable or a choice that says "cpu" here would say "cuda" on a GPU."""
    named = [value for value in (*node.args, *node.kwargs.values()) if isinstance(value, str)]
    if "cpu" not in named:
        return node.target == "cpu"
    calls = (each for each in locations.syntax_at(_node_at(node)) if isinstance(each, ast.Call))
    arguments = (value for call in calls for value in (*call.args, *(keyword.value for keyword in call.keywords)))
    return any(isinstance(value, ast.Constant) and value.value == "cpu" for value in arguments)


def _is_made_on_cpu_and_moved(node: Any) -> bool:
    """As in torch.arange(n).to(x.device)."""
    if node.target != "to" or not any(isinstance(value, torch.device) for value in (*node.args, *node.kwargs.values())):
        return False
    made = node.args[0]
    return getattr(made, "target", None) in _FACTORIES and made.kwargs.get("device") is None


def _indexes_by_mask(node: Any) -> bool:
    """Older torch's own test does not cover this. Inductor turns the case of one scalar value into a select."""
    if "index_put" not in str(node.target):
        return False
    masks = [index for index in node.args[1] if index is not None and index.meta["val"].dtype == torch.bool]
    return bool(masks) and node.args[2].meta["val"].numel() != 1
