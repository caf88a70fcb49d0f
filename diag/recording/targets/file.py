"""Targets that the user wrote: a Python file, or objects handed to diag.profile()."""

import importlib.util
import inspect
import linecache
import sys
from collections.abc import Callable, Iterator, Mapping
from importlib.machinery import SourceFileLoader
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from diag.errors import DiagError
from diag.evidence import Location
from diag.recording import locations
from diag.recording.instruments.accelerator import is_asynchronous
from diag.recording.instruments.tensors import map_tensors, tensors_in
from diag.recording.options import MAX_CYCLE, Options
from diag.recording.pickled_target import unpack
from diag.recording.targets.workload import Workload, seed_everything

_FOR_SCRIPTS = "For a script, use `diag run`."
_WHEN_REQUIRED = {"batch_size": 1, "seq_len": 128, "dtype": torch.float32}


def import_file(path: Path, fresh: bool = False) -> ModuleType:
    """With its neighbours importable. Inside a package, relative imports work too."""
    path = path.resolve()
    root = path.parent
    package: list[str] = []
    while (root / "__init__.py").exists() and root.name.isidentifier():
        root, package = root.parent, [root.name, *package]
    sys.path[:0] = dict.fromkeys([str(path.parent), str(root)])
    sys.path.append(str(Path.cwd()))
    name = ".".join([*package, path.stem])
    if not fresh and getattr(sys.modules.get(name), "__file__", None) == str(path):
        return sys.modules[name]
    if name in sys.modules or not path.stem.isidentifier():
        name = f"diag_target_{len(sys.modules)}"
    spec = importlib.util.spec_from_file_location(name, path, loader=SourceFileLoader(name, str(path)))
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def load_file(target: str, options: Options, device: torch.device) -> Workload:
    sys.argv = [target]
    offered = vars(import_file(Path(target), fresh=True))
    if not (callable(offered.get("get_model")) or "model" in offered or inspect.isclass(offered.get("Model"))):
        raise DiagError(f"{target} defines no model. Define get_model(), or `model`, or a class Model. {_FOR_SCRIPTS}")
    if "get_inputs" not in offered and "inputs" not in offered:
        raise DiagError(f"{target} defines no inputs. Define get_inputs(), or `inputs`. {_FOR_SCRIPTS}")
    return _build(target, offered, options, device)


def load_pickle(file: str, options: Options, device: torch.device) -> Workload:
    return _build("The model", unpack(Path(file)), options, device)


def _build(target: str, offered: Mapping[str, Any], options: Options, device: torch.device) -> Workload:
    dtype = getattr(torch, options.dtype) if options.dtype else None
    settings = {"batch_size": options.batch_size, "seq_len": options.seq_len, "dtype": dtype, "device": device}
    used: set[str] = set()

    def make(function: Callable[..., Any]) -> tuple[Any, set[str]]:
        parameters = inspect.signature(function).parameters
        passed = {name: value for name, value in settings.items() if name in parameters and value is not None}
        for name, value in _WHEN_REQUIRED.items():
            if name in parameters and parameters[name].default is inspect.Parameter.empty:
                passed.setdefault(name, value)
        used.update(passed)
        seed_everything(options.seed)
        return function(**passed), set(passed)

    if callable(offered.get("get_model")):
        model, model_took = make(offered["get_model"])
    elif "model" in offered and not isinstance(offered["model"], ModuleType):
        model, model_took = offered["model"], set()
    else:
        arguments = make(offered["get_init_inputs"])[0] if "get_init_inputs" in offered else ()
        model, model_took = offered["Model"](*arguments), set()
    if not callable(model) and "step" not in offered:
        raise DiagError(f"{target} gives a {type(model).__name__} as its model. It must be an nn.Module or a callable.")
    made, inputs_took = make(offered["get_inputs"]) if "get_inputs" in offered else (offered["inputs"], set())
    for name in ("batch_size", "seq_len"):
        if settings[name] is not None and name not in used:
            flag = name.replace("_", "-")
            raise DiagError(f"--{flag} would change nothing: give get_inputs() in {target} a `{name}` parameter.")

    cycled = isinstance(made, (Iterator, torch.utils.data.DataLoader))
    inputs = list(islice(made, MAX_CYCLE + 1)) if cycled else [made]
    if not inputs or (made is None and "step" not in offered):
        raise DiagError(
            f"{target} gives no inputs. In get_inputs(), return a tensor, tuple, list or dict, or yield batches."
        )
    own_devices = _chosen_devices(model, options)
    device = own_devices[0] if own_devices else device
    is_split = len(own_devices) > 1
    if isinstance(model, torch.nn.Module):
        _place(model, None if "device" in model_took or is_split else device, None if "dtype" in model_took else dtype)
    if is_split and any(is_asynchronous(tensor.device) for tensor in tensors_in(inputs)):
        inputs_took.add("device")
    place = (None if "device" in inputs_took else device, None if "dtype" in inputs_took else dtype)
    workload = Workload(
        model, [map_tensors(lambda tensor: _placed(tensor, *place), each) for each in inputs[:MAX_CYCLE]]
    )
    workload.at = locations.defined_at(model, offered.get("get_model"), offered.get("step"))
    if not workload.at.file and "__file__" in offered:
        workload.at = _assignment_of_model(offered["__file__"])
    workload.device = next(filter(is_asynchronous, own_devices), None)
    if is_split:
        workload.notes.append(f"The model is split over {', '.join(map(str, own_devices))}, so diag did not move it.")
    if cycled:
        capped = f"the first {MAX_CYCLE}" if len(inputs) > MAX_CYCLE else str(len(inputs))
        workload.notes.append(
            f"Steps cycle through {capped} inputs, loaded in advance. To time data loading too, use `diag run`."
        )
    batches = {tensors[0].shape[0] for each in workload.inputs if (tensors := tensors_in(each)) and tensors[0].ndim}
    if options.batch_size or len(batches) == 1:
        workload.work_per_step["samples"] = options.batch_size or batches.pop()
    return _with_step(workload, offered.get("step"), options)


def _with_step(workload: Workload, step: Any, options: Options) -> Workload:
    if callable(step):
        workload.step = step
        workload.generates = "generate" in getattr(getattr(step, "__code__", None), "co_names", ())
        if options.task != "forward":
            workload.notes.append(f"--task {options.task} is ignored: the target's own step() decides what a step is.")
        return workload
    if options.task == "generate":
        raise DiagError("--task generate is for hf: targets. In a file, define step(model, inputs) to call generate.")
    return workload.for_training() if options.task == "train" else workload.for_inference()


def _chosen_devices(model: Any, options: Options) -> list[torch.device]:
    """Where the target put its model, in the order of its weights. Empty where diag is to place it."""
    weights = model.parameters() if isinstance(model, torch.nn.Module) else ()
    devices = list(dict.fromkeys(weight.device for weight in weights if not weight.is_meta))
    if len(devices) > 1 and options.device not in (None, "cuda"):
        raise DiagError(
            f"The model is split over {', '.join(map(str, devices))}, and --device {options.device} would undo that. "
            "Leave --device out, or build the model on one device."
        )
    return devices if any(map(is_asynchronous, devices)) and options.device in (None, "cuda") else []


def _place(model: torch.nn.Module, device: torch.device | None, dtype: torch.dtype | None) -> None:
    if device is not None and any(t.device != device for t in (*model.parameters(), *model.buffers())):
        model.to(device)
    if dtype is not None:
        model.to(dtype)


def _placed(tensor: torch.Tensor, device: torch.device | None, dtype: torch.dtype | None) -> torch.Tensor:
    moved = tensor.to(device=device, dtype=dtype if tensor.is_floating_point() else None)
    return tensor if moved is tensor else moved.detach().requires_grad_(tensor.requires_grad)


def _assignment_of_model(file: str) -> Location:
    lines = enumerate(linecache.getlines(file), 1)
    return locations.locate(
        [(file, next((n for n, text in lines if text.startswith(("model ", "model:", "model="))), 1))]
    )
