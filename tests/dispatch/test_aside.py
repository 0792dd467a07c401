"""A budget stands aside while steps fit, and is back before one does not."""

import threading

import pytest
import torch
from fresh_process import linux, measured
from harness import CLOSE, engine, randn
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode

import fullres
from fullres.compat.steps import standing_aside
from fullres.dispatch.session import Session

pytestmark = pytest.mark.skipif(bool(standing_aside.missing()), reason="needs PyTorch 2.8")


def is_aside():
    return _get_current_dispatch_mode() is None


class Trainer:
    def __init__(self, device="cpu"):
        torch.manual_seed(0)
        layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.GELU(), nn.Conv2d(8, 8, 3), nn.Tanh()
        self.model, self.device = nn.Sequential(*layers).double().to(device), device
        self.forward, self.optimizer = (
            self.model,
            torch.optim.SGD(self.model.parameters(), 0.1, 0.9),
        )

    def step(self, side=16, passes=1):
        x = torch.linspace(0, 99, 3 * side * side, dtype=torch.float64).sin().view(1, 3, side, side)
        self.optimizer.zero_grad()
        sum(self.forward(x.to(self.device) + n).mean() for n in range(passes)).backward()
        self.optimizer.step()

    def warm_up(self, side=16):
        for _ in range(4):
            self.step(side)


@pytest.mark.parametrize(
    ("side", "later"), [(16, (640, 1)), (120, (120, 28))], ids=["larger input", "longer graph"]
)
def test_a_sudden_large_step_is_exact(device, side, later):
    plain, trainer = Trainer(device), Trainer(device)
    plain.warm_up(side)
    plain.step(*later)
    with fullres.budget("64MiB", device=device) as run:
        trainer.warm_up(side)
        assert is_aside()
        trainer.step(*later)
        assert not is_aside()
    report = run.report()
    assert report.backward_passes == 5
    assert report.ops_tiled or report.spilled_bytes or report.recomputed_bytes
    torch.testing.assert_close(trainer.model.state_dict(), plain.model.state_dict(), **CLOSE)


@linux
@pytest.mark.slow
def test_a_large_result_of_small_operands_stays_inside_the_budget():
    (growth,) = measured("""
        layer, line = nn.Linear(8, 8), torch.ones(12_000)
        with budget("96MiB", device="cpu"):
            for _ in range(4):
                (layer(torch.ones(2, 8)).sum() + (line + line).sum()).backward()
            assert not torch._C._len_torch_dispatch_stack()
            assert (line[:, None] + line).sum(dtype=torch.double) == 288e6
    """)
    assert growth <= 96


def test_what_was_made_meanwhile_can_spill():
    trainer, x, seen = Trainer(), randn(1, 3, 100, 100), []
    with fullres.budget("256MiB", device="cpu"):
        trainer.warm_up(100)
        loss = trainer.forward(x).mean()
        assert not engine().storages.activations
        with Session.current.working("a test") as ours:
            ours.policy.enter_pressure()
        assert len(engine().storages.activations) >= 4
        loss.register_hook(lambda _: seen.append(is_aside()))
        loss.backward()
        assert seen == [False]


def test_compiled_code_runs_once_its_inputs_have_fitted():
    def backend(graph, inputs):
        return lambda *args: calls.append(1) or graph(*args)

    calls, plain, trainer = [], Trainer(), Trainer()
    trainer.forward = torch.compile(trainer.model, backend=backend, fullgraph=True)
    sides = 16, 16, 16, 16, 400
    with fullres.budget("256MiB", device="cpu"), pytest.warns(UserWarning, match="torch.compile"):
        counts = [trainer.step(side) or len(calls) for side in sides]
    assert counts == [0, 0, 1, 2, 2]
    for side in sides:
        plain.step(side)
    torch.testing.assert_close(trainer.model.state_dict(), plain.model.state_dict(), **CLOSE)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_it_stays_for_ops_that_no_function_mode_would_see():
    trainer = Trainer()
    scripted = torch.jit.script(trainer.model)
    trainer.forward = lambda x: scripted(x)
    with fullres.budget("256MiB", device="cpu"):
        for _ in range(8):
            trainer.step()
            assert not is_aside()


def test_an_update_that_raises_leaves_no_gap():
    trainer = Trainer()
    with fullres.budget("64MiB", device="cpu") as run:
        trainer.warm_up()
        trainer.optimizer.param_groups[0]["lr"] = None
        with pytest.raises((TypeError, RuntimeError)):
            trainer.step()
        trainer.optimizer.param_groups[0]["lr"] = 0.1
        trainer.step(640)
    assert run.report().ops_tiled


def test_another_threads_deferred_work_gets_copies():
    trainer, results = Trainer(), []
    with fullres.budget("64MiB", device="cpu"):
        line = torch.ones(1 << 15)
        trainer.warm_up()
        thread = threading.Thread(target=lambda: results.append(line * torch.ones(1024, 1)))
        thread.start()
        thread.join()
        torch._C.TensorBase.zero_(line)
        assert results[0].amin() == 1


@pytest.mark.parametrize("steps", [1, 2, 4])
def test_the_end_restores_every_mode(steps):
    trainer = Trainer()
    with torch.device("cpu"):
        run = fullres.budget("256MiB", device="cpu").start()
        for _ in range(steps):
            trainer.step()
        run.stop()
        assert torch._C._len_torch_function_stack() == 1
    assert torch._C._len_torch_function_stack() == torch._C._len_torch_dispatch_stack() == 0
    assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()
