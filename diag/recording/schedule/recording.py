"""The state of one program's recording, which the passes share."""

from contextlib import suppress
from pathlib import Path

import torch

from diag.evidence import Probe
from diag.recording.hooks.torch_internals import unseen_by_modes
from diag.recording.instruments.cpu_peaks import measure_peaks
from diag.recording.instruments.denormals import denormal_weights
from diag.recording.instruments.memory import count_memory
from diag.recording.observers.observer_set import Observers
from diag.recording.schedule.pace import Pace, Program
from diag.recording.schedule.tracing import Tracing


class Recording:
    def __init__(self, observers: Observers, program: Program, pace: Pace, folder: Path) -> None:
        self.observers, self.program, self.pace, self.folder = observers, program, pace, folder
        self.recorder, self.evidence = observers.recorder, observers.recorder.evidence
        self.devices = [torch.device("cpu")]
        self.tracing: Tracing | None = None  # the latest
        self.is_traceable = True

    def new_tracing(self, file: str) -> Tracing:
        longest_s = max(self.evidence.host_log.steps_us if self.evidence.host_log else (), default=0) / 1e6
        self.tracing = Tracing(self.recorder, self.devices, self.folder / file, self.pace.budget, longest_s)
        return self.tracing

    def stop_tracing(self, why: str, wait: bool = True) -> None:
        """Now and for good. It may be called on any thread, and in the middle of a step."""
        if self.is_traceable:
            self.is_traceable = False
            self.recorder.warn(why)
        if self.tracing:
            self.tracing.close(wait)

    def describe_work(self) -> None:
        """It allocates, so it comes after the steps."""
        evidence, modules, device = self.evidence, self.program.modules(), self.devices[0]
        with self.recorder.probing(Probe.MEMORY):
            evidence.memory_log.memory = count_memory(modules, device)
        self.observers.describe_kernels()
        if device.type == "cpu":
            with suppress(RuntimeError), unseen_by_modes():  # the program may have used up the memory
                evidence.hardware.measured_peaks = measure_peaks()
                evidence.hardware.denormal_weights = denormal_weights(modules)
