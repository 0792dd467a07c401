"""Weights, gradients and optimiser state that exceed the budget are exact, and move little."""

import copy
import gc
import queue
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import pytest
import torch
from harness import CLOSE, assert_tiled, engine, is_virtual, randn, tiled
from torch import nn, optim

import fullres
from fullres.dispatch.engine.update_queue import UpdateQueue
from fullres.sizes import MIB

WIDTH, DEPTH = 96, 12
WEIGHT = 8 * WIDTH**2  # 72 KiB
WEIGHTS = DEPTH * WEIGHT
OPTIMISERS = {
    "AdamW": partial(optim.AdamW, foreach=True),
    "AdamW, fused": partial(optim.AdamW, fused=True, amsgrad=True),
    "AdamW, single": partial(optim.AdamW, foreach=False),
    "Adam with decay": partial(optim.Adam, foreach=True, weight_decay=0.1, maximize=True),
    "SGD": partial(optim.SGD, foreach=True, momentum=0.9, nesterov=True, weight_decay=0.1),
    "SGD, fused": partial(optim.SGD, fused=True, momentum=0.9),
    "RMSprop": partial(optim.RMSprop, foreach=True, momentum=0.9, centered=True),
    "RAdam": partial(optim.RAdam, foreach=True),
    "Rprop": partial(optim.Rprop, foreach=True),
    "Adafactor": partial(optim.Adafactor, foreach=True),
}
RARE = "Adam with decay", "SGD, fused", "RAdam", "Rprop", "Adafactor"


def network(width=WIDTH, depth=DEPTH, device="cpu"):
    torch.manual_seed(0)
    layers = [m for _ in range(depth) for m in (nn.Linear(width, width), nn.Softsign())]
    return nn.Sequential(*layers).double().to(device)


def backward(model, scale=lambda loss: loss):
    x = torch.linspace(-1, 1, 4 * model[0].in_features, dtype=torch.float64).view(4, -1)
    scale(model(x.to(model[0].weight.device)).square().sum()).backward()


def train(model, optimiser, steps=3):
    for _ in range(steps):
        optimiser.zero_grad()
        backward(model)
        optimiser.step()


def state_of(optimiser):
    weights = optimiser.param_groups[0]["params"]
    buffers = [x for p in weights for x in optimiser.state[p].values()]
    return [*weights, *[p.grad for p in weights], *buffers]


def traffic(work):
    """Return the bytes that go to the device and to the host."""
    pool = engine().pool
    before = pool.fetched, pool.spilled
    work()
    return pool.fetched - before[0], pool.spilled - before[1]


def compare(budget, program):
    """Run a program that returns its tensors, without and within the budget."""
    want = program()
    with budget:
        got = program()
        assert engine().streamer.is_awake
        assert engine().storages.virtual_bytes
        for mine, theirs in zip(got, want, strict=True):
            torch.testing.assert_close(mine, theirs, **CLOSE)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n in RARE)) for n in OPTIMISERS]
)
def test_an_optimiser_equals_plain_pytorch(offloading, name):
    def program():
        model = network()
        train(model, optimiser := OPTIMISERS[name](model.parameters(), 0.01))
        return state_of(optimiser)

    compare(offloading("both", WEIGHTS), program)


@pytest.mark.parametrize("name", ["AdamW", "AdamW, fused", "AdamW, single", "RMSprop"])
def test_state_crosses_once_each_way_and_ahead_of_need(offloading, name, monkeypatch):
    with offloading("both", 3 * WEIGHTS) as evictor:
        model = network()
        optimiser = OPTIMISERS[name](model.parameters(), 0.01)
        train(model, optimiser, 4)
        optimiser.zero_grad()
        backward(model)
        late, swapper = [], evictor.swapper
        swap_in = swapper.swap_in

        def note(record, keep_copy):
            late.append(record not in swapper.h2d_copies)
            swap_in(record, keep_copy)

        monkeypatch.setattr(swapper, "swap_in", note)
        up, down = traffic(optimiser.step)
        state = sum(x.nbytes for p in model.parameters() for x in optimiser.state[p].values())
        assert WEIGHTS < up <= state
        assert WEIGHTS < down <= state
        assert not any(late)


@pytest.mark.parametrize("name", ["AdamW", pytest.param("AdamW, fused", marks=pytest.mark.slow)])
def test_clipping_a_loss_scale_and_three_kinds_of_average(offloading, name):
    def program():
        model, scaler = network(), torch.amp.GradScaler("cpu", init_scale=4.0)
        weights = list(model.parameters())
        optimiser = OPTIMISERS[name](weights, 0.01)
        averages = [[p.detach().clone() for p in weights] for _ in range(3)]
        for step in range(3):
            optimiser.zero_grad()
            backward(model, scaler.scale)
            if step == 1:
                weights[4].grad[0, 0] = torch.inf
            else:
                scaler.unscale_(optimiser)
                nn.utils.clip_grad_norm_(weights, 0.01, foreach=True)
            scaler.step(optimiser)
            scaler.update()
            with torch.no_grad():
                torch._foreach_lerp_(averages[0], weights, 0.1)
                for place, weight in enumerate(weights):
                    averages[1][place].mul_(0.9).add_(weight, alpha=0.1)
                    averages[2][place] = 0.9 * averages[2][place] + 0.1 * weight
        assert scaler.get_scale() == 2
        return [*state_of(optimiser), *averages]

    compare(offloading("both", 2 * WEIGHTS), program)


@pytest.mark.parametrize("built", ["before", "inside"])
def test_inference_fetches_only_what_is_missing_and_writes_nothing_back(offloading, built):
    plain, x = network(depth=3 * DEPTH), randn(4, WIDTH)
    model = copy.deepcopy(plain) if built == "before" else None
    want = plain(x).detach()
    del plain
    with offloading("both", 2 * WEIGHTS), torch.inference_mode():
        model = model or network(depth=3 * DEPTH)
        for _ in range(3):
            model(x)
        up, down = traffic(lambda: torch.testing.assert_close(model(x), want, **CLOSE))
    assert WEIGHTS <= up < 2 * WEIGHTS
    assert down == 0


def test_an_average_that_is_rebound_is_fetched_ahead_of_need(offloading):
    with offloading("both", 2 * WEIGHTS) as evictor:
        model = network()
        optimiser = optim.SGD(model.parameters(), 0.01, foreach=True)
        averages = [p.detach().clone() for p in model.parameters() for _ in range(2)]
        for _ in range(4):
            train(model, optimiser, 1)
            before = evictor.evictions, engine().pool.fetched
            for place, average in enumerate(averages):
                averages[place] = 0.9 * average
        assert evictor.evictions == before[0]
        assert WEIGHTS < engine().pool.fetched - before[1] < 3 * WEIGHTS


def test_state_that_is_all_resident_takes_no_room_from_a_step(offloading):
    with offloading("both", 4 * WEIGHTS):
        backward(model := network())
        model.zero_grad()
        engine().streamer.wake()
        assert engine().streamer.begin_step(10 * WEIGHTS) == 0


def test_a_model_that_is_no_longer_used_makes_way(offloading):
    with offloading("both", 2 * WEIGHTS), torch.no_grad():
        first, second, x = network(depth=2 * DEPTH), network(), randn(4, WIDTH)
        for model in [first] * 2 + [second] * 8:
            model(x)
        assert traffic(lambda: second(x)) == (0, 0)
        assert any(map(is_virtual, first.parameters()))


@pytest.mark.parametrize("when", ["during its copy", "after it came back"])
def test_a_write_from_an_earlier_thread_is_not_lost(offloading, when):
    model, x = network(depth=3 * DEPTH), randn(4, WIDTH)
    weight = next(model.parameters())
    with ThreadPoolExecutor(1) as earlier:
        jobs, done = queue.Queue(), queue.Queue()
        earlier.submit(lambda: done.put(jobs.get(timeout=60).fill_(3)))
        with offloading("both", 2 * WEIGHTS) as evictor, torch.no_grad():
            model(x), model(x), weight.sum()
            record = engine().storages.find(weight)
            if when == "during its copy":
                evictor.start_d2h(record)
                evictor.swapper.d2h_copies[record].wait()
            jobs.put(weight.data)
            done.get(timeout=60)
            evictor.swap_out(record)
            assert weight.eq(3).all()


class Scripted(optim.Optimizer):
    """Its step is any function of two lists of large tensors."""

    def __init__(self, update, side=WIDTH, count=DEPTH):
        self.a, self.b = ([randn(side, side) for _ in range(count)] for _ in range(2))
        self.update = update
        super().__init__(self.a, {})

    def step(self):
        return self.update(self.a, self.b)


def reads_between(a, b):
    torch._foreach_add_(a, b)
    seen = [a[3].sum(), torch.tensor(a[5][0].tolist())]
    torch._foreach_mul_(a, 2)
    return seen


def writes_to_an_operand(a, b):
    scale = torch.tensor(2.0, dtype=torch.float64)
    made = torch._foreach_mul(b, scale)
    scale += 1
    b[2].zero_()
    return made


def shifts(a, b):
    torch._foreach_add_(a, b)
    torch._foreach_mul_(b, a[1:] + a[:1])
    torch._foreach_sub_(a[::2], b[1::2])
    return torch._foreach_div(a, b[::-1])


def rebinds(a, b):
    torch._foreach_add_(a, b)
    b[0].data = b[1].data
    a[2].t_()
    torch._foreach_add_(a, b)


def overlaps(a, b):
    torch._foreach_add_([x[:48] for x in a], [x[48:] for x in a])
    torch._foreach_mul_([x[24:72] for x in a], [x[:48] for x in b])
    return torch._foreach_add([x.t() for x in a], b)


def changes_type(a, b):
    made = torch._foreach_mul(a, 1j)
    torch._foreach_add_(a, b)
    return made, torch._foreach_add([x.float() for x in a], b), torch._foreach_norm(a)


def has_empty_and_scalar_elements(a, b):
    odd = [*a, a[0].new_empty(0), a[0].new_ones(())]
    torch._foreach_add_(odd, torch._foreach_mul(odd, odd))
    torch._foreach_mul_(a, [x.new_full((), 2) for x in a])
    return odd


def spoils_a_graph(a, b):
    with torch.enable_grad():
        loss = (torch.ones_like(a[0], requires_grad=True) * a[0]).sum()
    torch._foreach_add_(a, b)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def fails_at_the_call(a, b):
    torch._foreach_add_(a, b)
    for wrong in (partial(torch._foreach_mul_, a, 1j), partial(torch._foreach_add_, a, b[1:])):
        with pytest.raises(RuntimeError):
            wrong()


def raises(a, b):
    torch._foreach_add_(a, torch._foreach_sqrt(torch._foreach_abs(b)))
    raise ZeroDivisionError


@pytest.mark.parametrize(
    "update",
    [reads_between, writes_to_an_operand, shifts, rebinds, overlaps, changes_type,
     has_empty_and_scalar_elements, spoils_a_graph, fails_at_the_call, raises],
)  # fmt: skip
def test_queued_calls_cannot_be_told_from_immediate_ones(offloading, update):
    def program():
        torch.manual_seed(0)
        optimiser, returned = Scripted(update), None
        with suppress(ZeroDivisionError):
            returned = optimiser.step()
            with suppress(AttributeError):
                assert not engine().updates.calls
        return [returned, optimiser.a, optimiser.b]

    compare(offloading("both", WEIGHTS), program)


@pytest.mark.parametrize(("side", "count"), [(WIDTH, 30), (512, 1)], ids=["untiled", "tiled"])
def test_ctrl_c_waits_for_the_queued_calls(offloading, monkeypatch, side, count):
    run_batch = UpdateQueue._run_batch

    def interrupted(queue, batch):
        monkeypatch.setattr(UpdateQueue, "_run_batch", run_batch)
        signal.raise_signal(signal.SIGINT)
        run_batch(queue, batch)

    def update(a, b):
        torch._foreach_add_(a, torch._foreach_neg(b))
        torch._foreach_mul_(b, 2)
        return a[0].sum().item()

    with offloading("both", 3 * MIB):
        optimiser = Scripted(update, side, count)
        want = [x - y for x, y in zip(optimiser.a, optimiser.b)], [2 * y for y in optimiser.b]
        monkeypatch.setattr(UpdateQueue, "_run_batch", interrupted)
        with pytest.raises(KeyboardInterrupt):
            optimiser.step()
    torch.testing.assert_close((optimiser.a, optimiser.b), want, **CLOSE)


def test_an_error_in_a_batch_leaves_each_parameter_updated_or_untouched(offloading, monkeypatch):
    run_batch, batches = UpdateQueue._run_batch, []

    def failing(queue, batch):
        batches.append(None)
        if len(batches) == DEPTH // 2:
            raise fullres.SpillError("The disk is full.")
        run_batch(queue, batch)

    def update(a, b):
        torch._foreach_add_(a, torch._foreach_neg(b))
        torch._foreach_zero_(b)

    with offloading("both", WEIGHTS):
        optimiser = Scripted(update)
        before = [(x.clone(), y.clone()) for x, y in zip(optimiser.a, optimiser.b)]
        monkeypatch.setattr(UpdateQueue, "_run_batch", failing)
        with pytest.raises(fullres.SpillError):
            optimiser.step()
        done = [not y.any() for y in optimiser.b]
        assert 0 < sum(done) < DEPTH
        for x, (old_x, old_y), is_done in zip(optimiser.a, before, done):
            assert x.equal(old_x - old_y if is_done else old_x)


def one_parameter(name, device):
    torch.manual_seed(0)
    grid = randn(40, 40, device=device).requires_grad_()
    optimiser = OPTIMISERS[name]([grid], 0.01)
    scaler = torch.amp.GradScaler(device, init_scale=4.0)
    for step in range(3):
        optimiser.zero_grad()
        scaler.scale(grid.sin().sum() * (torch.inf if step == 1 else 1)).backward()
        if step == 2:
            scaler.unscale_(optimiser)
            nn.utils.clip_grad_norm_([grid], 1.0, foreach=True)
        scaler.step(optimiser)
        scaler.update()
    return state_of(optimiser)


@pytest.mark.parametrize("name", ["AdamW", "AdamW, fused", "AdamW, single", "SGD", "SGD, fused"])
def test_one_parameter_is_updated_in_tiles(name, device):
    want = one_parameter(name, device)
    with tiled(4096, room=0, device=device) as run:
        got = one_parameter(name, device)
        assert engine().storages.find(got[0]).node.data is not None
    if "single" not in name:
        assert_tiled(run.report(), "_fused_*" if "fused" in name else "_foreach_add*")
    torch.testing.assert_close(got, want, **CLOSE)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", [pytest.param("AdamW", marks=pytest.mark.smoke), "AdamW, fused", "AdamW, single"]
)
def test_on_a_gpu(name):
    def program():
        model = network(512, 20, "cuda")
        train(model, optimiser := OPTIMISERS[name](model.parameters(), 0.01))
        return state_of(optimiser)

    want = [x.cpu() for x in program()]
    gc.collect()
    torch.cuda.empty_cache()
    with fullres.budget(torch.cuda.memory_reserved() + 64 * MIB, device="cuda"):
        got = [x.cpu() for x in program()]
        assert engine().streamer.is_awake
    torch.testing.assert_close(got, want, **CLOSE)


def test_an_update_whose_error_ends_the_budget_is_kept(offloading):
    def update():
        torch.manual_seed(0)
        optimisers.append(Scripted(raises))
        optimisers[-1].step()

    optimisers = []
    with pytest.raises(ZeroDivisionError):
        update()
    with pytest.raises(ZeroDivisionError), offloading("both", WEIGHTS):
        update()
    torch.testing.assert_close(optimisers[1].a, optimisers[0].a, **CLOSE)
