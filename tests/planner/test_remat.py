import copy

import torch
from harness import CLOSE, assert_tiled, engine, is_virtual, randn, tiled
from torch import nn

from fullres.dispatch.pytorch import torch_private
from fullres.planner.planner import Planner


def test_a_borrow_that_is_evicted_while_a_pipeline_is_planned_outlives_the_pipeline(monkeypatch):
    choose = Planner._tile

    def evicting(planner, *args):
        while engine().storages.evict(None, 0):
            pass
        return choose(planner, *args)

    x = randn(40, 40)
    want = x * 2
    monkeypatch.setattr(Planner, "_tile", evicting)
    with tiled():
        y = x * 2
        del x
        y.sum()
        assert is_virtual(y)
    torch.testing.assert_close(y, want, **CLOSE)


def test_optimiser_state_makes_way_for_activations_and_weights_do_not():
    def train(model, look):
        torch.manual_seed(0)
        optimiser = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        for step in range(3):
            optimiser.zero_grad()
            loss = model(randn(1, 8, 24, 24)).square().mean()
            if step:
                look([layer.weight for layer in model], optimiser.state)
            loss.backward()
            optimiser.step()
        return model.state_dict(), optimiser.state_dict()["state"]

    def evict_what_rests(weights, state):
        storages, now = engine().storages, next(engine().pool.ticks)
        with torch_private.below_the_mode():
            while storages.evict(now, 0):
                pass
        assert all(is_virtual(state[weight]["momentum_buffer"]) for weight in weights)
        assert not any(map(is_virtual, weights))

    network = nn.Sequential(*[nn.Conv2d(8, 8, 3, padding=1) for _ in range(4)]).double()
    want = train(copy.deepcopy(network), lambda weights, state: None)
    with tiled(2048) as run:
        got = train(network, evict_what_rests)
    assert_tiled(run.report(), "convolution convolution_backward")
    torch.testing.assert_close(got, want, **CLOSE)
