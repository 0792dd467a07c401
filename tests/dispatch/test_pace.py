from types import SimpleNamespace

import pytest

from fullres.dispatch.policy.pace import PaceMeter


def test_the_quickest_pace_leaves_out_steps_that_warm_up():
    times = iter([0, 3000, 5200, 6400])

    def timestamp():
        at = next(times)
        return SimpleNamespace(at=at, query=lambda: True, elapsed_time=lambda end: end.at - at)

    meter = PaceMeter(timestamp)
    for lost in 0, 2, 1.2, 0.2:
        meter.end_step(lost)
    assert meter.read().slowdown == pytest.approx(2.2)
    assert meter.quickest().slowdown == pytest.approx(1.2)
