"""Runs the passes in order, as steps end."""

from collections.abc import Callable, Generator, Sequence
from contextlib import nullcontext
from typing import TypeVar

from diag.recording.schedule.recording import Recording

T = TypeVar("T")
# A pass yields how many steps it waits for, and is sent their kinds. With TURN_OVER it lets another program run.
Waiting = Generator[int, list[str], T]
Pass = Callable[[Recording], Waiting[None]]
TURN_OVER = 0
IDLE = -1  # it waits for a server's next step to begin
DROPPED = "dropped"  # the kind of a step that never ended, since its thread left the loop
STEP = "step"  # the kind of a step, where they are all alike


class Schedule:
    def __init__(self, recording: Recording, passes: Sequence[Pass]) -> None:
        self.is_finished = False
        self._recording, self._kinds = recording, list[str]()
        self._sequence = self._run(passes)
        self.steps_wanted = next(self._sequence)

    def step_ended(self, kind: str = STEP) -> None:
        self._kinds.append(kind)
        if len(self._kinds) == self.steps_wanted:
            self.resume()

    def resume(self) -> None:
        """Begins the next turn or a server's next step, where no step is wanted."""
        kinds, self._kinds, self.steps_wanted = self._kinds, [], TURN_OVER
        try:
            self.steps_wanted = self._sequence.send(kinds)
        except StopIteration:
            self.is_finished = True

    def close(self) -> None:
        """Ends the pass that is under way, which keeps what it has."""
        self.steps_wanted, self.is_finished = TURN_OVER, True
        try:
            if self._recording.tracing:
                self._recording.tracing.close()
        finally:
            self._sequence.close()

    def _run(self, passes: Sequence[Pass]) -> Waiting[None]:
        for each in passes:
            yield TURN_OVER
            yield from each(self._recording)


def wait_for_work(recording: Recording) -> Waiting[None]:
    """In a loop, each step begins as the one before ends. In a server it begins later, and on any thread."""
    if recording.evidence.serves:
        with recording.tracing.between_threads() if recording.tracing else nullcontext():
            yield IDLE


def wait_for(steps: int) -> Waiting[list[str]]:
    return (yield steps) if steps else []
