"""A `BudgetError` names the real cause, and a budget that is enough."""

import gc
import re
from contextlib import suppress

import numpy as np
import pytest
import torch
from torch import nn

import fullres

pytestmark = pytest.mark.filterwarnings("ignore:fullres. (Memory peaked|some tensors are lost)")


def error_of(work, limit):
    with pytest.raises(fullres.BudgetError) as caught, fullres.budget(limit, device="cpu"):
        work()
    return str(caught.value)


def ranked(size):
    return torch.ones(size, requires_grad=True).neg().sort().values.square().sum().backward()


def large(*shape):
    return torch.rand(shape, requires_grad=True) + 1


def earlier_op_with_a_larger_backward_pass():
    first = large(3_500_000).cumprod(0).sum()
    (first + torch.rand(4_000_000).sort().values.sum()).backward()


def deferred_op_that_needs_more():
    first = large(30_000_000).cumprod(0)
    (torch.rand(4_000_000).sort().values.sum() + first.sum()).backward()


def many_small_weights():
    model = nn.Sequential(*[nn.Linear(120, 120) for _ in range(700)])
    (model(torch.rand(2, 120)).sum() + large(1_500_000).sort().values.sum()).backward()
    torch.optim.Adam(model.parameters()).step()


def fused_optimiser():
    layer = nn.Linear(4000, 4000)
    (layer(torch.rand(2, 4000)).sum() + torch.rand(4_000_000).sort().values.sum()).backward()
    torch.optim.Adam(layer.parameters(), fused=True).step()


def fails_in_the_backward_pass():
    nn.LSTM(64, 64)(torch.rand(30_000, 1, 64))[0].square().mean().backward()


STEPS = {
    "sort": lambda: ranked(5_000_000),
    "scan": lambda: large(8_000_000).logcumsumexp(0).sum().backward(),
    "small result": lambda: torch.linalg.det(large(200_000, 8, 8)).sum().backward(),
    "earlier op": earlier_op_with_a_larger_backward_pass,
    "deferred op": deferred_op_that_needs_more,
    "small weights": many_small_weights,
    "fused optimiser": fused_optimiser,
    "backward": fails_in_the_backward_pass,
}


def advised(message):
    return re.search(r"A budget of (\w+) would do", message)[1]


def fits(work, limit):
    gc.collect()  # what an earlier error's traceback holds
    with fullres.budget(limit, device="cpu") as run:
        work()
    return run.report().peak_bytes <= run.report().budget_bytes


@pytest.mark.one_in(3)
@pytest.mark.slow
@pytest.mark.parametrize("name", STEPS)
def test_the_budget_that_it_names_fits_the_step(name):
    message = error_of(STEPS[name], "64MiB")
    assert "NumPy" not in message
    assert ("would do for the whole step" in message) == (name == "backward")
    assert fits(STEPS[name], advised(message))


TIGHT = {
    "no rule": lambda: torch.ones(6_000_000).neg().cummax(0),
    "one line": lambda: torch.ones(16_000_000).neg().cumsum(0),
    "count of a mask": lambda: torch.ones(12_000_000).bool().cumsum(0),
    "product of bytes": lambda: torch.ones(12_000_000).byte().cumprod(0),
    "wider sum": lambda: torch.ones(20_000_000).half().cumsum(0, dtype=torch.float32),
    "workspace": lambda: torch.ones(6_000_000).neg().sort(),
    "backward in tiles": lambda: large(10_000_000).cummax(0).values.sum().backward(),
}


@pytest.mark.parametrize("name", TIGHT)
def test_two_thirds_of_the_budget_that_it_names_are_too_little(name):
    gc.collect()
    gc.freeze()
    mib = int(advised(error_of(TIGHT[name], "64MiB"))[:-3])
    assert fits(TIGHT[name], f"{mib}MiB")
    with suppress(fullres.BudgetError):
        assert not fits(TIGHT[name], f"{mib * 2 // 3}MiB")


def test_inference_is_not_told_to_make_room_for_gradients():
    def work():
        return large(8_000_000).logcumsumexp(0)

    gc.collect()
    gc.freeze()  # A graph that another test has left alive would count as a pass to come.
    with torch.no_grad():
        inference = error_of(work, "64MiB")
        assert fits(work, advised(inference))
    training = error_of(work, "64MiB")
    assert "backward" not in inference
    assert "backward" in training


@pytest.mark.slow
def test_a_later_op_is_left_to_the_estimate():
    def work():
        (large(6_000_000).cumprod(0).sum() + large(20_000_000).cummax(0).values.sum()).backward()

    message = error_of(work, "64MiB")
    assert "after this op cannot be known yet: `fullres estimate`" in message
    assert fits(work, fullres.estimate(work).smallest_budget_bytes)


@pytest.mark.parametrize(
    ("hold", "cause", "innocent"),
    [
        (lambda: torch.from_numpy(np.ones(15 << 20)).add_(1), "address NumPy", "own arrays"),
        (lambda: np.ones(15 << 20), "the program's own arrays", "address NumPy"),
        (lambda: [torch.ones(10_000) for _ in range(3000)], "small, sparse", "address NumPy"),
    ],
)
def test_what_fills_the_budget_comes_first(hold, cause, innocent):
    message = error_of(lambda: (hold(), ranked(2_000_000)), "128MiB")
    assert re.search(f"most of the budget of 128 MiB cannot be spilled: [^;]*{cause}", message)
    assert innocent not in message
