"""Picks out the host events of one kind: the user's lines, layers, library calls, operators and backward nodes."""

import re
import sys

import numpy as np

from diag.analysis.timeline.device_view import DeviceView
from diag.trace import names
from diag.trace.names import OPERATOR_ROLES, Role
from diag.trace.timeline import Ints, distinct
from diag.trace.transparent import TRANSPARENT_FILE

# The profiler strips the install folder from paths, so in somebody's trace a library is known only by its name.
_PACKAGES = {
    *("accelerate", "apex", "datasets", "deepspeed", "diag", "diffusers", "einops", "flash_attn", "lightning"),
    *("numpy", "nvtx", "peft", "pytorch_lightning", "sglang", "thunder", "timm", "torch", "torchao", "torchaudio"),
    *("torchvision", "tqdm", "transformers", "triton", "vllm", "xformers", "librosa", "h5py", "yaml", "mlflow"),
    *("PIL", "cv2", "pandas", "scipy", "sklearn", "tokenizers", "huggingface_hub", "tensorboard", "wandb", "megatron"),
    *("matplotlib", "safetensors"),
}
_LIBRARIES = {*_PACKAGES, *sys.stdlib_module_names, *(f"{name}.py" for name in sys.stdlib_module_names)}
_INSTALLED = re.compile(r"(site|dist)-packages|torchinductor|[\\/]lib[\\/]python\d|^<|^typing_extensions\.py$")
_PLUMBING = re.compile(r"(^|[\\/])diag[\\/](recording|api)[\\/]|modules.module\.py\(\d+\): \w*_call_impl$")


def source_line(name: str) -> tuple[str, int] | None:
    """The file and line that a line range or one of the user's frames names."""
    if name.startswith(names.LINE_PREFIX):
        return names.parse_line(name)
    frame = names.PYTHON_FRAME.match(name)
    if not frame or _INSTALLED.search(frame[1]) or re.split(r"[\\/]", frame[1])[0] in _LIBRARIES:
        return None
    return frame[1], int(frame[2])


def user_events(view: DeviceView) -> Ints:
    """diag's own stack pass marks every line. torch.profiler's stacks give only each function's first line."""
    lines = view.events(Role.LINE)
    if len(lines) or not len(view.events(Role.FRAME)) or names.STEP in view.timeline.names:
        return lines
    return view.named(view.events(Role.FRAME), view.timeline.names_where(source_line))


def layer_events(view: DeviceView) -> Ints:
    """diag's own pass has the model's names. torch.profiler's stacks number each class's instances instead."""
    return view.events(Role.LAYER if len(view.events(Role.LAYER)) else Role.MODULE)


def library_calls(view: DeviceView, lines: Ints) -> Ints:
    """The frames that the user's lines call directly, other than their own functions, a module's call and diag's."""
    if not (len(lines) and len(view.events(Role.FRAME))):
        return view.events(Role.LIBRARY_CALL)
    host, names_where = view.host, view.timeline.names_where
    frames = view.named(view.events(Role.FRAME), ~names_where(lambda name: name.startswith(TRANSPARENT_FILE)))
    events = distinct(np.concatenate([lines, frames, view.events(Role.LAYER, Role.MODULE)]))
    parent, is_line = view.parents(events), np.isin(events, lines)
    called = events[np.isin(parent, lines) & ~is_line & (host.role[events] == Role.FRAME)]
    has_lines = parent[host.role[events] == Role.LINE]
    return view.named(np.setdiff1d(called, has_lines), ~names_where(_PLUMBING))


def called_operators(view: DeviceView) -> Ints:
    """Not those that they call in turn, nor what only holds operators, as a backward node or a custom function does."""
    events = view.events(*OPERATOR_ROLES)
    is_aten = view.timeline.names_where(lambda name: name.startswith("aten::"))
    return view.outermost(events[is_aten[view.host.name[events]] | (view.host.role[events] == Role.COMPUTE)])


def backward_nodes(view: DeviceView) -> Ints:
    is_node = view.timeline.names_where(lambda name: name.startswith(names.BACKWARD_PREFIX))
    return np.flatnonzero(is_node[view.host.name] & view.in_process)


def optimizer_steps(view: DeviceView) -> Ints:
    is_step = view.timeline.names_where(lambda name: name.startswith(names.OPTIMIZER_STEP_PREFIX))
    return view.outermost(view.named(view.events(Role.RANGE), is_step))


def forward_origins(view: DeviceView, events: Ints) -> Ints:
    """For each event of a backward pass, the forward operator that it differentiates. Otherwise -1."""
    nodes, (forward, backward) = backward_nodes(view), view.timeline.autograd_links
    forward_of = np.full(len(nodes) + 1, -1)
    forward_of[np.searchsorted(nodes, view.enclosing(backward, nodes), side="right")] = forward
    forward_of[0] = -1
    return forward_of[np.searchsorted(nodes, view.enclosing(events, nodes), side="right")]
