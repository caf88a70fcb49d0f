"""Where this rank stands in its collectives. Nothing here waits for a device or another rank."""

import json
from contextlib import suppress
from typing import Any

import torch

from diag.job_evidence import Collectives
from diag.recording.hooks.torch_internals import has_cuda_context

_DUMPS = ("_dump_nccl_trace_json", "_dump_fr_trace_json")  # the Flight Recorder of NCCL, and that of gloo


def process_groups() -> dict[str, Collectives]:
    c10d, unfinished, found = torch.distributed.distributed_c10d, _unfinished_collectives(), {}
    for group, name in dict(c10d._world.pg_names).items():
        with suppress(RuntimeError):  # not every backend counts
            ranks, begun = c10d.get_process_group_ranks(group), group._get_sequence_number_for_group()
            found[name] = Collectives(ranks=ranks, begun=begun, unfinished=unfinished.get(name))
    return found


def _unfinished_collectives() -> dict[str, str]:
    """The oldest of each group."""
    entries: list[dict[str, Any]] = []
    for name in _DUMPS:
        with suppress(RuntimeError, AttributeError, ValueError):
            entries += json.loads(getattr(torch._C._distributed_c10d, name)(True, False)).get("entries", [])
    waiting = (entry for entry in reversed(entries) if not entry.get("retired") and entry.get("state") != "completed")
    return {entry["process_group"][0]: entry["profiling_name"].rpartition(":")[2] for entry in waiting}


def has_unfinished_work() -> bool:
    """Only of devices that are in use, since asking another would make a context on it."""
    with suppress(RuntimeError):
        used = (n for n in range(torch.cuda.device_count()) if has_cuda_context(n))
        return any(not torch.cuda.default_stream(n).query() for n in used)
    return False
