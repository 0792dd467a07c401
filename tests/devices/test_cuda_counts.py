"""What a step costs on the simulated card, in counts that no busy machine changes."""

import gc
import sys
from contextlib import nullcontext, suppress
from statistics import median

import pytest
import torch
from harness import engine, is_virtual
from torch import nn

import fullres
from fullres.devices.cuda import CudaBackend
from fullres.dispatch.offload.swap import Swapper
from fullres.planner.step_history import StepHistory
from fullres.sizes import MIB

card = sys.modules.get("card_kernels")
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not (card and card.DRY), reason="needs the simulated card, with --dry"),
]
LAYERS, SHAPE = 24, (1, 64, 256, 256)  # 16 MiB for each activation


def last_step(limit=None, steps=4, size=lambda step: 256):
    """Return the card's counts for the last of some steps, and the calls inside fullres."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    calls, package = [0], fullres.__path__[0]

    def count(frame, event, argument):
        calls[0] += event == "call" and frame.f_code.co_filename.startswith(package)

    kinds = lambda: nn.Conv2d(64, 64, 3, 1, 1), lambda: nn.BatchNorm2d(64), nn.ReLU
    with fullres.budget(limit * MIB, device="cuda") if limit else nullcontext() as run:
        model = nn.Sequential(*[kind() for _ in range(LAYERS) for kind in kinds]).cuda()
        for step in range(steps):
            x, before = torch.ones(*SHAPE[:3], size(step), device="cuda"), card.counters()
            sys.setprofile(count if step == steps - 1 else None)
            try:
                model(x).mean().backward()
            finally:
                sys.setprofile(None)
            spent = {name: n - before[name] for name, n in card.counters().items()}
            model.zero_grad()
            torch.cuda.synchronize()
        spent["followed"] = limit and engine().steps.followed_steps
        spent["peak"] = torch.cuda.max_memory_reserved() / MIB
    return spent | {"calls": calls[0], "report": run and run.report()}


@pytest.fixture(autouse=True)
def same_host(monkeypatch):
    """The plan must not depend on how fast this machine queues kernels."""
    monkeypatch.setattr(CudaBackend, "launch_seconds", lambda backend: 10e-6)


@pytest.fixture(scope="module")
def plain():
    return last_step(steps=1)


@pytest.fixture
def leads(monkeypatch):
    """Collect, for each copy, how many kernels were queued between its start and its end."""
    found, began = {"swap_out": [], "swap_in": []}, {}

    def note(method, action):
        original = getattr(Swapper, method)

        def noted(swapper, record, *args, **kwargs):
            action(record, card.counters()["kernels"])
            return original(swapper, record, *args, **kwargs)

        monkeypatch.setattr(Swapper, method, noted)

    for start, end in ("start_d2h", "swap_out"), ("start_h2d", "swap_in"):
        note(start, lambda record, now, end=end: began.update({(record, end): now}))
        note(
            end, lambda record, now, end=end: found[end].append(now - began.get((record, end), now))
        )
    return found


def test_a_planned_step_moves_what_is_missing_and_the_host_never_waits(plain, leads):
    ours = last_step(limit := 480)
    assert ours["followed"] == 3
    assert ours["peak"] <= limit < plain["peak"]
    assert (ours["syncs"], ours["frees"]) == (0, 0)
    assert 0 < ours["up_bytes"] == ours["down_bytes"] < (plain["peak"] - limit / 2) * MIB
    assert ours["kernels"] < 1.4 * plain["kernels"]
    assert ours["calls"] < 60 * plain["kernels"]
    swaps = int(ours["down_bytes"] / (16 * MIB))
    assert median(leads["swap_out"][-swaps:]) >= 2
    assert median(leads["swap_in"][-swaps:]) >= 2


def test_a_new_size_at_each_step_keeps_following():
    assert last_step(480, size=lambda step: (256, 240, 272, 248)[step])["followed"] == 3


def test_a_step_that_fits_passes_no_dispatch_mode(plain):
    ours = last_step(2048)
    assert (ours["kernels"], ours["down_bytes"], ours["syncs"]) == (plain["kernels"], 0, 0)
    assert ours["calls"] < 4 * plain["kernels"]


def test_an_input_arrives_in_one_copy_although_its_layers_are_tiled(monkeypatch):
    image = torch.ones(SHAPE).pin_memory()
    monkeypatch.setattr(StepHistory, "largest_untiled", lambda *_: image.nbytes // 2)
    with fullres.budget("256MiB", device="cuda"):
        first = image.cuda()
        engine().policy.enter_pressure()
        assert not is_virtual(image.cuda())
        assert is_virtual(first.to("cuda", copy=True))  # As large, but the host waits for no tile.


def test_the_price_is_told_once_and_reported(caplog):
    report = last_step(480, steps=6)["report"]
    (line,) = [record.getMessage() for record in caplog.records if record.name == "fullres"]
    assert "a budget of 480 MiB and " in line
    assert "of RAM, about " in line
    assert f"about {report.slowdown:.1f} times as long" in str(report)


def test_every_convolution_gets_its_workspace(monkeypatch):
    """cuDNN takes twice the input's size, and after one OOM keeps to a slower algorithm."""
    granted, charge = [], card.charge

    def with_workspace(name, args, *rest):
        if "convolution" in name:
            granted.append(False)
            with suppress(torch.OutOfMemoryError):
                torch.empty(2 * args[0].nbytes, dtype=torch.uint8, device="cuda")
                granted[-1] = True
        charge(name, args, *rest)

    monkeypatch.setattr(card, "charge", with_workspace)
    assert last_step(272, steps=3)["followed"] == 2
    assert len(granted) >= 6 * LAYERS
    assert all(granted)
