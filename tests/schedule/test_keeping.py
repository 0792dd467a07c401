import torch
from harness import CLOSE, engine, is_hollow, randn, tiled

from fullres.schedule.scheduler import Scheduler


def test_a_loan_that_is_evicted_while_a_sweep_is_planned_outlives_the_sweep(monkeypatch):
    choose = Scheduler._tile

    def evicting(scheduler, stage):
        while engine().storages.evict(None, 0):
            pass
        return choose(scheduler, stage)

    x = randn(40, 40)
    want = x * 2
    monkeypatch.setattr(Scheduler, "_tile", evicting)
    with tiled():
        y = x * 2
        del x
        y.sum()
        assert is_hollow(y)
    torch.testing.assert_close(y, want, **CLOSE)
