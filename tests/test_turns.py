"""A worker hands over the machine only once its threads are quiet."""

import pytest

from diag.recording.worker import quiet


class SpinningClock:
    """Some thread burns a core until the given time."""

    def __init__(self, until):
        self.now, self.until = 0.0, until

    def perf_counter(self):
        return self.now

    def process_time(self):
        return min(self.now, self.until)

    def sleep(self, seconds):
        self.now += seconds


@pytest.mark.parametrize(
    ("spins_s", "goes_quiet", "waited_s"), [(0, True, 0.005), (0.012, True, 0.02), (9, False, 0.25)]
)
def test_a_turn_ends_when_the_spinning_does(monkeypatch, spins_s, goes_quiet, waited_s):
    clock = SpinningClock(spins_s)
    monkeypatch.setattr(quiet, "time", clock)
    assert quiet.wait_until_quiet() == goes_quiet
    assert clock.now == pytest.approx(waited_s, abs=0.001)
