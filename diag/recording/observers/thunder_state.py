"""Reads Thunder's caches and splits, and labels its prologue, which emits no profiler events."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from diag.evidence import Probe, SignalKind
from diag.privacy import quoted
from diag.recording import locations
from diag.recording.hooks.ranges import labelled
from diag.recording.recorder import Recorder
from diag.trace import names
from diag.units import plural

_LABELS = {
    "prologue_fn": names.THUNDER_PROLOGUE,
    "computation_fn": names.THUNDER_COMPUTATION,
    "epilogue_fn": names.THUNDER_EPILOGUE,
}


@contextmanager
def stage_labels(jitted: list[Any]) -> Iterator[None]:
    caches = [function._lc_cs.interpreter_cache for function in jitted]
    originals = [list(cache) for cache in caches]
    for cache in caches:
        for index, entry in enumerate(cache):
            stages = {field: getattr(entry, field) for field in _LABELS}
            cache[index] = entry._replace(**{f: labelled(stage, _LABELS[f]) for f, stage in stages.items() if stage})
    try:
        yield
    finally:
        for cache, original in zip(caches, originals, strict=True):
            cache[: len(original)] = original


def describe_prologues(jitted: list[Any]) -> str | None:
    entries = [function._lc_cs.interpreter_cache[-1] for function in jitted if function._lc_cs.interpreter_cache]
    symbols = [symbol for entry in entries for symbol in entry.prologue_traces[-1].bound_symbols]
    checks = sum(symbol.sym.name.startswith("check") for symbol in symbols)
    return f"Thunder's prologue checks {plural(checks, 'condition')} on each call" if entries else None


def executors(jitted: list[Any]) -> str:
    found = (str(executor.name) for function in jitted for executor in function._lc_cd.executors_list)
    return ", ".join(dict.fromkeys(name for name in found if not name.startswith("__")))


def watch_misses(jitted: Any, recorder: Recorder, subject: str) -> None:
    """Thunder swallows the failed check. The cache grows only on a miss, so steady calls never come through here."""

    class Cache(list[Any]):
        def append(self, entry: Any) -> None:
            if self:
                with recorder.probing(Probe.THUNDER_MISS_REASONS):
                    recorder.add(
                        SignalKind.THUNDER_MISS,
                        locations.locate(locations.users_stack()),
                        _why(self[-1]),
                        subject=subject,
                    )
            super().append(entry)

    jitted._lc_cs.interpreter_cache = Cache(jitted._lc_cs.interpreter_cache)


def _why(entry: Any) -> str:
    frame: Any = sys._getframe()
    while frame.f_code.co_name != "get_computation_and_inputs":
        frame = frame.f_back
    from thunder.core.compile_data import compile_data_and_stats

    names_in_call = frame.f_locals
    try:
        with compile_data_and_stats(names_in_call["cd"], names_in_call["cs"]):
            entry.prologue_fn(*names_in_call["args"], **names_in_call["kwargs"])
    except Exception as error:  # whatever the failed check raises is the reason
        return quoted(" ".join(str(error).split()).rstrip(".") or type(error).__name__, 200)
    return "the reason is unknown, as the checks of Thunder's earlier cache entry now pass"


def fx_functions(backend: Any) -> list[Callable[..., Any]]:
    return [function for info in backend.subgraph_infos for function in info.thunder_compiled_fns or []]


def report_splits(backend: Any, recorder: Recorder) -> None:
    for info in backend.subgraph_infos:
        nodes = {node.name: node for node in info.original_graph_module.graph.nodes}
        pieces = plural(len(info.submodule_to_compiled_functions), "piece")
        for reason in info.split_reasons or []:
            named = re.search(r"name: (\w+)", reason.info or "")
            node = nodes.get(named[1]) if named else None
            at = locations.locate(locations.frames_in(node.meta.get("stack_trace") or "")) if node else None
            target = getattr(node.target, "__name__", node.target) if node else None
            text = f"Thunder cannot run {target}" if node else quoted(str(reason.info), 200)
            recorder.add(SignalKind.THUNDER_SPLIT, at, text, subject=pieces)
