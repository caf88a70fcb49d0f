"""Finds a script's steps: its optimizer's, else its outermost model's calls, or whatever --step names.

Where the script records those in a CUDA graph of its own, the replays of that graph are the steps.
"""

import inspect
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import islice
from types import FrameType, ModuleType
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch

from diag.errors import DiagError
from diag.recording import locations
from diag.recording.hooks.patching import Leave, Watch, hide_from_dynamo, watch_calls
from diag.recording.hooks.torch_internals import unwrapped
from diag.recording.instruments.call_kinds import EVAL, TRAIN, evaluates, kind_of_call, trains
from diag.recording.observers.model_inputs import InputWatch, largest_shape
from diag.recording.observers.wrappers import Wrapper
from diag.recording.script.script_run import ScriptRun

_REBUILDS = 8
SEARCH_MINUTES = 10  # for the function that --step names. Until it is found, every Python call is slower


class _CallSite(NamedTuple):
    kind: type
    frames: tuple[tuple[str, int], ...]

    @classmethod
    def of(cls, root: Any) -> "_CallSite":
        return cls(type(root), tuple(locations.users_stack()))


class _Identity(NamedTuple):
    """Of a model or an optimizer, which diag must not keep in memory once the script has dropped it."""

    kind: type
    address: int

    @classmethod
    def of(cls, thing: Any) -> "_Identity":
        return cls(type(thing), id(thing))


class StepFinder:
    def __init__(self, run: ScriptRun, wanted: str | None, after_step: Callable[[], None]) -> None:
        self.run, self.wanted, self._after_step = run, wanted, after_step
        self.steps = 0  # of those that the plan counts, and so the same on every rank
        self.source: Any = None  # the optimizer, module or function that marks steps
        self.has_optimizer = False
        self._called: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._latest_at: WeakValueDictionary[_CallSite, Any] = WeakValueDictionary()
        self._rebuilds: Counter[_CallSite] = Counter()
        self._watched_optimizers: set[type] = set()
        self._stepping: set[int] = set()  # the threads that are inside an optimizer's step
        self._captured_a_step = False
        self._step_graphs: set[int] = set()
        self._graphed_models: set[int] = set()
        self._has_replayed = False  # since the graphed model's last eager call
        self._kind = TRAIN  # of the step that is under way
        self._trained: set[int] = set()
        self._optimizers: list[int] = []  # those that end a step of their own, as a GAN's two do
        self._has_run_forward = False  # in this step
        self._newest_optimizer = 0
        self._trains_at: locations.Frames = []
        self._inputs = InputWatch(run.evidence)
        self._is_capturing = run.observers.captures.is_capturing
        self._watch(torch.cuda.CUDAGraph, "capture_end", self._on_capture_end)
        self._watch(torch.cuda.CUDAGraph, "replay", self._on_replay)
        run.roots.on_call = self._on_root
        self._cannot_search = wanted not in (None, "optimizer", "module") and sys.getprofile() is not None
        if wanted in (None, "optimizer"):
            self._watch(torch.optim.Optimizer, "__init__", self._on_new_optimizer)
        elif wanted != "module" and not self._cannot_search:
            self._search_ends_s = time.monotonic() + SEARCH_MINUTES * 60
            self._search = Watch(self._on_wanted_name, run.give_up)
            sys.setprofile(self._on_any_call)
            run.observers.stack.callback(self._stop_searching)

    def advice(self) -> str | None:
        """Why no step was found, where that is known."""
        if self.source is None and self.has_optimizer:
            return (
                "The script creates an optimizer but never calls its step(). To treat model calls as steps, use "
                "--step module."
            )
        if self.source is None and self._cannot_search:
            return f"diag cannot look for a function '{self.wanted}' while a Python profiler runs. Leave out --step."
        if self.source is None and self.wanted not in (None, "module"):
            return (
                f"Nothing named '{self.wanted}' was called. --step takes 'optimizer', 'module', or the name of a "
                "class or function."
            )
        return None

    def _watch(self, owner: Any, name: str, on_call: Callable[..., Leave | None]) -> None:
        watch_calls(self.run.observers.stack, owner, name, on_call, self.run.give_up)

    def _choose(self, marker: Any, words: str) -> None:
        if self.source is not None:
            self.run.restart()
        self.steps = 0
        self.source, self.run.keeps_discovering = marker, isinstance(marker, _CallSite)
        self.run.evidence.environment["step"] = words

    def _follows_optimizer(self) -> bool:
        return isinstance(self.source, _Identity) and issubclass(self.source.kind, torch.optim.Optimizer)

    def _step(self, next_kind: str = TRAIN, is_extra: bool = False) -> None:
        if self.run.done and not self.run.will_stop:
            return
        if self._is_capturing():
            self._captured_a_step = True
            return
        ended, self._kind, self._has_run_forward = self._kind, next_kind, False
        self.run.step(ended, is_extra)
        self.steps += not is_extra
        self._after_step()

    def _on_capture_end(self, graph: Any) -> None:
        # With nothing else to go by, as for a graph of plain functions, any graph will do.
        if self._captured_a_step or (self.source is None and not self.has_optimizer and self.wanted is None):
            self._step_graphs.add(id(graph))
        self._captured_a_step = False

    def _on_replay(self, graph: Any) -> None:
        if id(graph) in self._step_graphs and not self.run.roots.is_running():
            if self.source is not self._step_graphs:
                self._choose(self._step_graphs, "from one replay of the script's CUDA graph to the next")
            self._has_replayed = True
            self.run.evidence.graphs.own.replays += not self.run.done
            self._step()

    def _on_captured_call(self, root: Any, inputs: tuple[Any, ...]) -> None:
        if not self.has_optimizer and self.source in (_Identity.of(root), None):
            self._graphed_models.add(id(root))
            self.run.roots.follow(root)
        if id(root) in self._graphed_models:
            self._captured_a_step = True
            self.run.evidence.graphs.own.captured_shapes.append(largest_shape(inputs))

    def _on_eager_call(self, inputs: tuple[Any, ...]) -> None:
        """Beside a replay it is a part of that step. Where the replays have stopped, it is a step itself."""
        own, had_replayed, self._has_replayed = self.run.evidence.graphs.own, self._has_replayed, False
        if not had_replayed and not self.run.done:
            own.eager_calls, own.eager_shape = own.eager_calls + 1, largest_shape(inputs)
            own.eager_at = own.eager_at if own.eager_at.file else locations.locate(locations.users_stack())
        if not had_replayed:
            self._step()

    def _on_new_optimizer(self, optimizer: Any, /, *args: Any, **kwargs: Any) -> Leave:
        self.has_optimizer, self._newest_optimizer = True, id(optimizer)
        return partial(self._watch_optimizers, type(optimizer))

    def _watch_optimizers(self, kind: type) -> None:
        """torch's step hooks cannot serve: Dynamo traces them, and they run inside torch's own profiler range."""
        if kind not in self._watched_optimizers:
            self._watched_optimizers.add(kind)
            self._watch(kind, "step", self._on_optimizer_step)

    def _on_optimizer_step(self, optimizer: Any, /, *args: Any, **kwargs: Any) -> Leave | None:
        if threading.get_ident() in self._stepping:  # one optimizer inside another
            return None
        self._stepping.add(threading.get_ident())
        return partial(self._after_optimizer_step, optimizer)

    def _after_optimizer_step(self, optimizer: Any) -> None:
        self._stepping.discard(threading.get_ident())
        identity = _Identity.of(optimizer)
        if self._is_capturing():
            self._captured_a_step = True
            return
        if not self._follows_optimizer():
            self._choose(identity, f"one {type(optimizer).__name__}.step()")
        elif id(optimizer) == self._newest_optimizer and type(optimizer) is self.source.kind:
            # Made since the last step, as for each fold or each image: it takes the place of the one before.
            self._optimizers[:1], self.source = [id(optimizer)], identity
        self._newest_optimizer = 0
        if identity == self.source or (self._has_run_forward and self.wanted is None):
            self._end_training_step(identity)

    def _end_training_step(self, optimizer: _Identity) -> None:
        if optimizer.address not in self._optimizers:
            self._optimizers.append(optimizer.address)
        number = self._optimizers.index(optimizer.address) + 1
        self._kind = TRAIN if number == 1 else f"train (optimizer {number})"
        self._step(is_extra=optimizer != self.source)

    def _between_optimizer_steps(self, root: Any) -> None:
        """An evaluation pass would otherwise be part of the next training step."""
        is_eval = id(root) in self._trained and evaluates(root)
        if self._kind == EVAL and (is_eval or trains(root)):
            self._step(EVAL if is_eval else TRAIN, is_extra=True)
        elif is_eval and not self._has_run_forward:
            self._kind = EVAL
            self._note_evaluation()
        elif not self._trains_at and trains(root):
            self._trains_at = locations.users_stack()
        self._has_run_forward |= trains(root)

    def _note_evaluation(self) -> None:
        """Where its calls part ways with those that train."""
        if (log := self.run.evidence.host_log) and not log.evaluates_at.file:
            own = (frame for frame in locations.users_stack() if frame not in self._trains_at)
            log.evaluates_at = locations.locate(islice(own, 1))

    def _on_root(self, root: Any, inputs: tuple[Any, ...]) -> None:
        """A step runs from one call to the next, so it includes the loader and all else between them."""
        if self.has_optimizer and self.wanted is None and id(root) not in self._trained and _is_training_model(root):
            self._trained.add(id(root))
            self.run.roots.follow(root)
        if self._is_capturing():
            self._on_captured_call(root, inputs)
        elif self.source is self._step_graphs and id(root) in self._graphed_models:
            self._on_eager_call(inputs)
        elif self._follows_optimizer():
            if not self._has_run_forward and id(root) in self._trained and trains(root):
                self._inputs.note(inputs, self.run.recorder.phase, is_training=True)
            self._between_optimizer_steps(root)
        elif self.source == _Identity.of(root):
            if not self.has_optimizer or isinstance(root, Wrapper):
                self._inputs.note(inputs, self.run.recorder.phase, is_training=False)
                self._step(kind_of_call(root, inputs))
        elif isinstance(self.source, _CallSite) and self.source == _CallSite.of(root):
            self._step(kind_of_call(root, inputs))
        elif (self.source is None or isinstance(self.source, _CallSite)) and self._suits(root):
            self._consider(root, inputs)  # throwaway modules at start-up give way to a model that stays

    def _consider(self, root: Any, inputs: tuple[Any, ...]) -> None:
        """What is called once is start-up. So wait for a second call, or for one line to call model after model."""
        site = _CallSite.of(root)
        if site not in self._latest_at:  # the one before has been freed
            self._rebuilds[site] += 1
        self._latest_at[site] = root
        if self._called.get(id(root)) is root:
            self.run.roots.follow(root)
            self._choose(_Identity.of(root), f"from one call of {_name(root)} to the next")
        elif self._rebuilds[site] == _REBUILDS and self.source is None and isinstance(root, torch.nn.Module):
            self._choose(site, f"from one call of a new {_name(root)} to the next")
        else:
            self._called[id(root)] = root
            return
        self._stop_searching()
        self._kind = kind_of_call(root, inputs)
        self._step(self._kind)

    def _suits(self, root: Any) -> bool:
        if self.wanted not in (None, "module"):
            return _name(root) == self.wanted
        if isinstance(root, Wrapper):  # it may hold the optimizer's step; if that shows after all, it takes over
            return True
        is_model = unwrapped(root) is not root or next(root.parameters(), None) is not None
        return not self.has_optimizer and (self.wanted == "module" or is_model)

    def _on_any_call(self, frame: FrameType, event: str, value: object) -> None:
        if event == "call" and frame.f_code.co_name == self.wanted:
            self._search.enter(frame)
        elif event == "call" and time.monotonic() > self._search_ends_s:
            self._stop_searching()
            self.run.give_up(DiagError(f"nothing named '{self.wanted}' was called in {SEARCH_MINUTES} minutes."))

    def _on_wanted_name(self, frame: FrameType) -> None:
        code = frame.f_code
        first_argument = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
        for owner in (sys.modules.get(frame.f_globals.get("__name__", "")), *type(first_argument).__mro__):
            found = None if owner is None else vars(owner).get(code.co_name)
            if inspect.isfunction(found) and locations.code_of(found) is code:
                self._stop_searching()
                self._watch_function(owner, found, code.co_name)
                self._choose(code, f"from one call of {code.co_name}() to the next")
                return

    def _watch_function(self, owner: Any, function: Callable[..., Any], name: str) -> None:
        stack, give_up = self.run.observers.stack, self.run.give_up
        watch_calls(stack, owner, name, lambda *args, **kwargs: self._step(), give_up, stays=inspect.ismodule(owner))
        if inspect.ismodule(owner):  # `from engine import train_step` has made another name for it
            for module in list(sys.modules.values()):
                if type(module) is ModuleType and vars(module).get(name) is function:
                    setattr(module, name, getattr(owner, name))

    def _stop_searching(self) -> None:
        if sys.getprofile() == self._on_any_call:
            sys.setprofile(None)


def _is_training_model(root: Any) -> bool:
    return isinstance(root, torch.nn.Module) and trains(root) and next(root.parameters(), None) is not None


def _name(root: Any) -> str:
    return root.name if isinstance(root, Wrapper) else type(unwrapped(root)).__name__


hide_from_dynamo(StepFinder._on_any_call)
