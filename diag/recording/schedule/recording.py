"""The state of one program's recording, which the passes share."""

from contextlib import suppress
from functools import partial
from pathlib import Path

import torch

from diag.evidence import Probe
from diag.gpus import is_simulated
from diag.recording.hooks.torch_internals import unseen_by_modes
from diag.recording.instruments.cpu_peaks import measure_peaks
from diag.recording.instruments.denormals import denormal_weights
from diag.recording.instruments.memory import count_memory
from diag.recording.observers.observer_set import Observers
from diag.recording.schedule import cupti
from diag.recording.schedule.pace import Pace, Program
from diag.recording.schedule.tracing import Tracing


class Recording:
    def __init__(self, observers: Observers, program: Program, pace: Pace, folder: Path) -> None:
        self.observers, self.program, self.pace, self.folder = observers, program, pace, folder
        self.recorder, self.evidence = observers.recorder, observers.recorder.evidence
        self.devices = [torch.device("cpu")]
        self.tracing: Tracing | None = None  # the latest
        self.is_traceable = True
        self.wants_cupti_detached = False  # where the program goes on after the recording
        self.why_cupti_stays: str | None = "the last trace ended early"

    def new_tracing(self, file: str) -> Tracing:
        longest_s = max(self.evidence.host_log.steps_us if self.evidence.host_log else (), default=0) / 1e6
        self.tracing = Tracing(self.recorder, self.devices, self.folder / file, self.pace.budget, longest_s)
        return self.tracing

    def end_last_trace(self, tracing: Tracing) -> None:
        if self.wants_cupti_detached and self.has_cupti() and tracing.is_open:
            self.why_cupti_stays = cupti.why_not_detach(self.evidence.serves)
            if not self.why_cupti_stays:
                tracing.stop_profiler = partial(cupti.stop_and_detach, self.devices[0])

    def has_cupti(self) -> bool:
        return self.tracing is not None and self.devices[0].type == "cuda" and not is_simulated(self.evidence.device)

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
