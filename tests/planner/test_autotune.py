from dataclasses import dataclass

import pytest

from fullres.planner.autotune import Autotuner, Tiling
from fullres.planner.clock import Lap

STALLED = Lap(kernels=1.0, stalled=1.0, host=0.1)


class Device:
    """Finishes each step once the host has queued `lag` more of them."""

    def __init__(self, lag=0):
        self.lag, self.steps, self.time = lag, 0, 0.0
        self.autotuner = Autotuner(lambda: Event(self, self.steps, self.time))

    def step(self, whole, tiled, lap=STALLED, nbytes=1):
        tiles_more = self.autotuner.begin_step() is not Tiling.LEAST
        self.time += nbytes * (tiled if tiles_more else whole)
        self.autotuner.end_step(nbytes, lap)
        self.steps += 1
        return "T" if tiles_more else "w"


@dataclass
class Event:
    device: Device
    step: int
    time: float

    def query(self):
        return self.device.steps > self.step + self.device.lag

    def elapsed_time(self, end):
        assert end.query(), "CUDA raises an error for this"
        return end.time - self.time


@pytest.mark.parametrize(
    ("tiled", "lag", "ways"),
    [(1.5, 0, "wTTwTTTT"), (2.5, 0, "wTTwwwww"), (1.5, 1, "wwTTTTTT"), (2.5, 1, "wwTTTwww")],
)
def test_more_tiles_stay_only_if_they_are_quicker(tiled, lag, ways):
    device = Device(lag)
    assert "".join(device.step(2.0, tiled) for _ in ways) == ways


@pytest.mark.parametrize("lap", [Lap(1.0, 0.1, 0.0), Lap(1.0, 1.0, 1.0)])
def test_a_step_that_waits_for_its_kernels_or_the_host_gets_no_trial(lap):
    device = Device()
    assert {device.step(2.0, 1.0, lap) for _ in range(6)} == {"w"}


def test_a_modest_stall_gets_a_trial_since_the_clock_misses_the_allocators_waits():
    device = Device()
    assert "".join(device.step(2.7, 2.0, Lap(1.6, 0.3, 0.5)) for _ in range(6)) == "wTTwTT"


def test_a_slow_first_timing_does_not_decide():
    device = Device()
    assert "".join(device.step(whole, 2.5) for whole in (9, 2, 2, 2, 2, 2)) == "wTTwww"


def test_one_slow_step_changes_nothing_but_two_do():
    device = Device()
    assert "".join(device.step(2.0, tiled) for tiled in (1, 9, 1, 1, 1, 1, 9, 9, 9)) == "wTTwTTTTw"


def test_steps_of_different_sizes_are_compared_by_the_byte():
    device = Device()
    assert "".join(device.step(2.0, 1.5, nbytes=n) for n in (1, 3, 3, 3, 0, 3)) == "wTTwTT"


@pytest.mark.parametrize(
    ("seconds", "ways"), [((3, 2, 1), "LSMMSLMM"), ((3, 1, 2), "LSMMSLSS"), ((1, 2, 3), "LSMMSLLL")]
)
def test_a_plan_that_stalls_is_tried_against_tiles(seconds, ways):
    device, taken = Device(), ""
    for _ in ways:
        way = device.autotuner.begin_step()
        device.time += dict(zip(Tiling, seconds))[way]
        device.autotuner.end_step(1, None if way is Tiling.LEAST else STALLED)
        device.steps, taken = device.steps + 1, taken + way.name[0]
    assert taken == ways
