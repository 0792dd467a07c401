"""The edges of a budget on a GPU, in little memory, so that CI can run them on a simulated one."""

import ctypes
import gc
import subprocess
import sys
from contextlib import contextmanager, nullcontext

import pytest
import torch
from harness import CLOSE, engine, is_virtual
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fullres
from fullres.dispatch.session import Session
from fullres.sizes import MIB

pytestmark = [pytest.mark.gpu, pytest.mark.smoke]
aten = torch.ops.aten


@pytest.fixture(autouse=True)
def empty_card():
    gc.collect()
    torch.cuda.empty_cache()


@contextmanager
def card_of(mib):
    """Leave this process so much more of the card."""
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + mib * MIB) / total)
    try:
        yield
    finally:
        if Session.current is not None:
            Session.current.exit(None, "abandon")
        torch.cuda.set_per_process_memory_fraction(1.0)


def more(mib):
    return torch.cuda.memory_reserved() + mib * MIB


def network(depth=10):
    torch.manual_seed(0)
    layers = [m for _ in range(depth) for m in (nn.Conv2d(4, 4, 1), nn.Tanh())]
    return nn.Sequential(*layers).double().cuda()


def image():
    return torch.linspace(-1, 1, 4 * 400 * 400, dtype=torch.float64).view(1, 4, 400, 400)


def gradients(model, steps=1):
    for _ in range(steps):
        model.zero_grad()
        model(image().cuda()).square().mean().backward()
    return [p.grad.cpu() for p in model.parameters()]


def test_optimiser_state_larger_than_the_card_is_read_and_trained_on():
    def train(device, first):
        weights = [nn.Parameter(torch.full((1 << 19,), 1.0 + i, device=device)) for i in range(16)]
        optimizer = torch.optim.Adam(weights, 0.1, foreach=False)
        for budget in (first, nullcontext()):
            with budget:
                optimizer.zero_grad()
                sum(w.square().sum() for w in weights).backward()
                optimizer.step()
            left.append(Session.current is not None)
        state = [s["exp_avg_sq"] for s in optimizer.state.values()]
        return [t.detach().cpu() for t in (*weights, *state)]

    left = []
    want = train("cpu", nullcontext())
    with card_of(80):
        torch.testing.assert_close(train("cuda", fullres.budget()), want)
    assert left[2]


def test_a_result_larger_than_the_card_is_read_and_then_freed():
    before = torch.cuda.memory_reserved()
    with card_of(64):
        with torch.inference_mode(), fullres.budget(device="cuda"):
            line = torch.arange(5000.0, device="cuda")
            result = line[:, None] + line
        assert is_virtual(result)
        assert torch.equal(result.cpu(), line.cpu()[:, None] + line.cpu())
        del line, result
        torch.cuda.empty_cache()
        assert Session.current is None
        assert torch.cuda.memory_reserved() <= before


def test_a_held_forward_pass_stops_no_smaller_budget_and_keeps_its_values():
    want, model, errors = gradients(network(24)), network(24), []
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    with card_of(96):
        try:
            with fullres.budget():
                gradients(model, 2)
                loss = model(image().cuda()).square().mean()
                raise KeyboardInterrupt
        except KeyboardInterrupt as error:
            errors.append(error)
        assert engine().storages.virtual_bytes
        with fullres.budget(before + 56 * MIB):
            torch.cuda.reset_peak_memory_stats()
            again = gradients(model)
            assert torch.cuda.max_memory_reserved() <= before + 56 * MIB
        held = torch.autograd.grad(loss, list(model.parameters()))
        torch.testing.assert_close([again, [g.cpu() for g in held]], [want, want], **CLOSE)


def test_the_large_segment_is_given_back():
    model, before = network(20), torch.cuda.memory_reserved()
    with fullres.budget(more(90)):
        kept = torch.ones(MIB, device="cuda")
        gradients(model, 3)
        assert max(s["total_size"] for s in torch.cuda.memory_snapshot()) > 45 * MIB
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= before + 24 * MIB
    assert kept.sum() == MIB


def test_the_step_goes_on_in_what_another_program_leaves():
    runtime, taken = ctypes.CDLL(None), ctypes.c_void_p()
    if not hasattr(runtime, "cudaMalloc"):
        pytest.skip("cannot reach the CUDA runtime")
    want, model = gradients(network(24)), network(24)
    torch.cuda.empty_cache()
    with fullres.budget() as run:
        model(image()[..., :64, :64].cuda())
        nbytes = ctypes.c_size_t(torch.cuda.mem_get_info()[0] - 72 * MIB)
        assert not runtime.cudaMalloc(ctypes.byref(taken), nbytes)
        try:
            got = gradients(model)
            assert engine().pool.limit < more(72)
        finally:
            runtime.cudaFree(taken)
    torch.testing.assert_close(got, want, **CLOSE)
    assert not run.report().warnings


@pytest.mark.parametrize("grad", [False, True], ids=["frozen", "discarded graphs"])
def test_a_loop_without_a_backward_pass_leaks_nothing(grad):
    layer, field = network(1).requires_grad_(grad), image()[..., :64, :64].cuda()
    with fullres.budget(more(256)):
        objects = []
        for _ in range(3):
            for _ in range(200):
                field = layer(field).detach() * field.mean((2, 3), keepdim=True)
            gc.collect()
            objects.append(len(gc.get_objects()))
    assert objects[2] - objects[1] < 600


def test_labels_stay_in_range_when_a_convolution_changes_its_last_bits():
    class OtherBits(TorchDispatchMode):
        calls = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            self.calls += op is aten.convolution.default
            return result * (1 + 1e-7 * self.calls) if op is aten.convolution.default else result

    conv, x = nn.Conv2d(3, 32, 1).cuda(), torch.randn(1, 3, 100, 70).cuda()
    with OtherBits(), fullres.budget(more(256), tile="64KiB"), torch.no_grad():
        scores = conv(x)
        best, labels = scores.max(1)
        best.mean().item()
        assert labels.max() < 32
        assert (scores == best).any(1).all()


@pytest.fixture
def kernels():
    """Return a library of ops that this test may define."""
    with torch.library._scoped_library("fullres_test", "DEF") as library:
        yield library


def test_a_kernel_that_writes_and_then_allocates_runs_once(kernels):
    def halve(x):
        x.mul_(0.5)
        torch.empty(12 * MIB, dtype=torch.uint8, device="cuda")

    kernels.define("halve(Tensor(a!) x) -> ()")
    kernels.impl("halve", halve, "CUDA")
    with fullres.budget(more(96)):
        idle = [torch.ones(MIB, device="cuda") + i for i in range(21)]
        torch.ops.fullres_test.halve(x := torch.ones(8, device="cuda"))
        assert x.tolist() == [0.5] * 8
        assert [t[0].item() for t in idle] == list(range(1, 22))


def test_batches_that_a_side_stream_prepares_do_not_race():
    model, side, batch = network(8), torch.cuda.Stream(), image().pin_memory()

    def load():
        with torch.cuda.stream(side):
            return batch.cuda(non_blocking=True).mul(2).sub_(1)

    def train():
        model.zero_grad()
        coming = load()
        for _ in range(2):
            torch.cuda.current_stream().wait_stream(side)
            x, coming = coming, load()
            x.record_stream(torch.cuda.current_stream())
            model(x).square().mean().backward()
        torch.cuda.synchronize()
        return [p.grad.cpu() for p in model.parameters()]

    want = train()
    for mib in (56, 66):
        torch.cuda.empty_cache()
        with fullres.budget(more(mib)) as run:
            torch.testing.assert_close(train(), want, **CLOSE)
        assert run.report().spilled_bytes or run.report().recomputed_bytes


def test_an_estimate_follows_shapes_although_a_card_is_there(tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch\n"
        "net = torch.nn.Conv2d(3, 8, 3).cuda()\n"
        "net(torch.randn(1, 3, 256, 256, device='cuda')).mean().backward()\n"
        "torch.optim.AdamW(net.parameters()).step()\n"
    )
    command = [sys.executable, "-m", "fullres", "estimate", "train.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "A plain step holds" in done.stdout
    assert "real step" not in done.stdout + done.stderr


def test_the_layer_that_brings_the_budget_to_the_gpu_is_part_of_the_trace():
    model, x = network(2), image()[..., :128, :128].cuda()
    with fullres.budget(more(256)):
        for _ in range(2):
            model.zero_grad()
            model(x).mean().backward()
        assert engine().steps.followed_steps == 1
