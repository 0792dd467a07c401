"""A step that follows a plan is exact and inside its budget, also where the plan is wrong."""

import copy
import logging
from contextlib import suppress

import pytest
import torch
from dispatch.like_a_gpu import LINKS, SHAPE
from harness import CLOSE, engine, randn
from torch import nn

from fullres.sizes import KIB

ROOM = 1500 * KIB


class Network(nn.Module):
    """Does something else than usual before the layer `at`."""

    def __init__(self, depth=4):
        super().__init__()
        kinds = lambda: nn.Conv2d(4, 4, 1), lambda: nn.BatchNorm2d(4), nn.Tanh, nn.Softplus
        self.layers = nn.ModuleList([kind() for _ in range(depth) for kind in kinds]).double()

    def forward(self, x, at=None, detour=None):
        seen = [x]
        for place, layer in enumerate(self.layers):
            x = detour(x, seen) if place == at else x
            x = layer(x) + seen[-4] if place % 4 == 3 else layer(x)
            seen = [*seen[-3:], x] if at is None or place > at else [*seen, x]
        return x.square().mean()


def fail(x, seen):
    raise ZeroDivisionError


def in_backward(x, seen):
    x = x.view_as(x)
    if x.requires_grad:
        x.register_hook(lambda grad: grad * seen[len(seen) // 2])
    return x


DETOURS = {
    "another op": lambda x, seen: x.cos(),
    "an evicted operand": lambda x, seen: x * seen[len(seen) // 3].detach(),
    "a write to a source": lambda x, seen: (seen[0].data.mul_(0.5), x)[1],
    "other operands": lambda x, seen: seen[len(seen) // 2],
    "an exception": fail,
    "in the backward pass": in_backward,
}


def step(model, optimizer, x, *detour):
    optimizer.zero_grad()
    with suppress(ZeroDivisionError):
        model(x.clone(), *detour).backward()
        optimizer.step()


def results(model):
    return [*model.state_dict().values(), *[p.grad for p in model.parameters()]]


def compare(offloading, link, program):
    """Return the number of steps that followed a plan, after checking values and memory."""
    plain = Network()
    model = copy.deepcopy(plain)
    torch.manual_seed(1)
    program(plain, torch.optim.SGD(plain.parameters(), 0.1, 0.9))
    torch.manual_seed(1)
    with offloading(link, ROOM):
        program(model, torch.optim.SGD(model.parameters(), 0.1, 0.9))
        followed = engine().steps.followed_steps
    torch.testing.assert_close(results(model), results(plain), **CLOSE)
    return followed


@pytest.mark.parametrize("link", LINKS)
def test_the_second_step_follows_a_plan_and_evicts_nothing_unplanned(offloading, link):
    def program(model, optimizer):
        for _ in range(3):
            step(model, optimizer, randn(*SHAPE))
            if engine_is_there():
                counts.append((engine().policy.evictor.evictions, engine().step_peak()))

    counts = []
    assert compare(offloading, link, program) == 2
    assert 0 < counts[0][0] == counts[2][0]
    assert counts[2][1] <= 1.03 * ROOM


def engine_is_there():
    with suppress(AttributeError):
        return engine()


@pytest.mark.parametrize("detour", DETOURS)
def test_a_mismatch_at_every_position_is_exact(offloading, detour):
    def program(model, optimizer):
        for at in range(len(model.layers)):
            if engine_is_there():
                engine().steps.cache._mistakes = engine().steps.cache._pause = 0
            for arguments in [(), (), (at, DETOURS[detour])]:
                step(model, optimizer, randn(*SHAPE), *arguments)

    assert compare(offloading, [*LINKS][len(detour) % 3], program) >= 4


def test_new_sizes_and_validation_keep_the_plan(offloading):
    def program(model, optimizer):
        for rows in (40, 38, 42, 36, 40):
            step(model, optimizer, randn(2, 4, rows, 52))
            with torch.no_grad():
                model(randn(2, 4, 48, 52))

    assert compare(offloading, "both", program) == 4


def test_a_far_larger_image_goes_to_tiles_and_the_next_follows_again(offloading):
    def program(model, optimizer):
        for rows in (40, 40, 240, 40, 40):
            step(model, optimizer, randn(2, 4, rows, 52))

    assert compare(offloading, "both", program) == 3


@pytest.mark.parametrize("kind", ["accumulation", "two optimisers"])
def test_steps_of_several_kinds_each_get_their_plan(offloading, kind):
    def program(model, optimizer):
        other = torch.optim.Adam(model.layers[0].parameters(), eps=1e-3)
        for turn in range(18):
            if kind == "accumulation":
                model(randn(*SHAPE)).backward()
                if turn % 3 == 2:
                    optimizer.step()
                    optimizer.zero_grad(set_to_none=turn < 17)
            else:
                detour = (5, DETOURS["another op"]) if turn % 2 else ()
                step(model, other if turn % 2 else optimizer, randn(*SHAPE), *detour)
            if turn == 11 and engine_is_there():
                early.append(engine().steps.followed_steps)

    early = []
    assert compare(offloading, "both", program) - early[0] == 6


def test_the_log_says_what_was_done_and_why(offloading, caplog):
    def program(model, optimizer):
        for detour in [(), (), (6, DETOURS["another op"])]:
            step(model, optimizer, randn(*SHAPE), *detour)

    with caplog.at_level(logging.DEBUG, "fullres"):
        compare(offloading, "both", program)
    for words in ("as memory ran short", "following a plan", "as planned", "`cos` came in place"):
        assert words in caplog.text


def test_a_step_that_only_begins_like_a_known_one_is_traced(offloading):
    model, x = Network(), randn(*SHAPE)
    narrow = nn.Conv2d(4, 1, 1, stride=3).double()
    with offloading("both", ROOM):
        narrow(x).repeat(1, 4, 3, 3).sin().sum().backward()  # so the next seems 36 times as large
        for _ in range(6):
            model.zero_grad()
            model(x).backward()
        assert engine().steps.followed_steps


def test_a_plan_reaches_the_small_layers_before_a_late_large_one(offloading):
    layers = [layer for _ in range(40) for layer in (nn.Conv2d(4, 4, 1), nn.Tanh())]
    model = nn.Sequential(*layers, nn.Conv2d(4, 68, 1)).double()
    with offloading("both", 2 * ROOM) as evictor:
        evictions = []
        for _ in range(2):
            model.zero_grad()
            model(randn(1, 4, 40, 52)).sum().backward()
            evictions.append(evictor.evictions)
        assert engine().steps.followed_steps == 1
    assert 0 < evictions[0] == evictions[1]


@pytest.mark.parametrize("logged", [{0}, {1, 3}, {0, 2}])
def test_ops_on_small_tensors_may_come_and_go(offloading, logged):
    """A gradient scaler's first step has such ops, and so has a step that logs."""

    def log(x, seen):
        torch.full((), 2.0).sqrt().item()
        return x

    def program(model, optimizer):
        for turn in range(4):
            step(model, optimizer, randn(*SHAPE), *[(), (9, log)][turn in logged])

    assert compare(offloading, "both", program) == 3
