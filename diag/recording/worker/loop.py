"""Runs a workload's steps."""

import time
from contextlib import nullcontext
from typing import Any

import torch

from diag.recording.instruments.accelerator import devices_in_use, is_asynchronous, own_sync, synchronize
from diag.recording.probes.ranges import Range
from diag.recording.simulator.controls import mark_progress
from diag.recording.targets.workload import Label, Workload
from diag.trace import names


class Loop:
    """Runs steps as a user's loop would: each result stays alive until the next one returns."""

    def __init__(self, workload: Workload, device: torch.device, sync_each_step: bool, mark_step: bool) -> None:
        self.workload, self.device = workload, device
        self.devices = [device]
        self.find_devices()
        self.cycle = len(workload.inputs)
        self.result: Any = None
        self._sync_each_step = sync_each_step and is_asynchronous(device)
        self._mark_step = mark_step
        self._position = 0

    def find_devices(self) -> None:
        """A step is over only when every device that it uses is done."""
        self.devices = list(dict.fromkeys([self.device, *filter(is_asynchronous, devices_in_use())]))

    def whole_cycles(self, steps: float) -> int:
        return max(1, -(-int(steps) // self.cycle)) * self.cycle

    def run(self, steps: int) -> float:
        """Seconds for these steps, from an idle device to an idle device."""
        step, model, devices = self.workload.step, self.workload.model, self.devices
        batches, sync, mark = self._next_inputs(steps), self._sync_each_step, self._mark_step
        with self.workload.grad_mode():
            synchronize(*devices)
            began = time.perf_counter()
            for inputs in batches:
                if mark:
                    torch.compiler.cudagraph_mark_step_begin()
                self.result = step(model, inputs)
                if sync:
                    synchronize(*devices)
            synchronize(*devices)
            return time.perf_counter() - began

    def run_marked(self, steps: int, name: str = names.STEP, inside: Label = nullcontext) -> None:
        """The same, with a range around each step and around each sync of ours."""
        step, model, marker = self.workload.step, self.workload.model, Range(name)
        with self.workload.grad_mode():
            for inputs in self._next_inputs(steps):
                with marker, inside():
                    if self._mark_step:
                        torch.compiler.cudagraph_mark_step_begin()
                    self.result = step(model, inputs)
                    if self._sync_each_step:
                        own_sync(*self.devices)
            own_sync(*self.devices)

    def _next_inputs(self, steps: int) -> list[Any]:
        mark_progress()
        first, self._position = self._position, (self._position + steps) % self.cycle
        return [self.workload.inputs[(first + i) % self.cycle] for i in range(steps)]
