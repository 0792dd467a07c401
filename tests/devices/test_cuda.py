"""What only a real card can show. Run with `pytest -m gpu`; it needs 4 GiB of free memory."""

import copy
import gc
from contextlib import contextmanager
from itertools import chain, pairwise

import pytest
import torch
import torch.nn.functional as F
from harness import CLOSE, assert_tiled, check, engine, in_layout, is_virtual, randn, tiled
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import fullres
from fullres.sizes import KIB, MIB

pytestmark = pytest.mark.gpu
DEVICE = "cuda"
LIMIT = 256 * MIB
# The limit counts cuBLAS's workspaces, which stay allocated for every stream that has used one.
ROOMY = {"limit": "1GiB", "device": DEVICE}


@contextmanager
def bounded(**options):
    """A budget whose peak is read from the allocator, before the exit brings tensors back."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    limit = LIMIT + torch.cuda.memory_reserved()
    with fullres.budget(limit, device=DEVICE, **options) as run:
        yield run
        assert torch.cuda.max_memory_reserved() <= limit


def has_philox():
    """Return whether a longer draw moves the generator further, which an emulator's may not."""
    generator, offsets = torch.Generator(DEVICE), []
    for count in (1, 1 << 24):
        torch.rand(count, device=DEVICE, generator=generator.manual_seed(0))
        offsets.append(generator.get_offset())
    return offsets[1] > offsets[0]


def network(dtype):
    layers = [nn.Conv2d(3, 16, 3, padding=1)]
    for _ in range(3):
        layers += [nn.BatchNorm2d(16), nn.SiLU(), nn.Conv2d(16, 16, 3, padding=1)]
    return nn.Sequential(*layers).to(DEVICE, dtype)


def step(model, image):
    loss = model(image.to(DEVICE)).square().mean()
    loss.backward()
    return [t.detach().cpu() for t in (loss, *model.buffers(), *gradients(model))]


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def distance(got, want):
    got, want = (torch.cat([t.double().flatten() for t in tensors]) for tensors in (got, want))
    return ((got - want).norm() / want.norm()).item()


@pytest.mark.parametrize("host_limit", ["auto", "64MiB", 0])
def test_a_step_is_exact_within_the_limit(host_limit):
    model, image = network(torch.float64), randn(1, 3, 896, 896)
    want = step(copy.deepcopy(model), image)
    with bounded(host_limit=host_limit) as run:
        got = step(model, image)
    assert run.report().spilled_bytes
    torch.testing.assert_close(got, want, **CLOSE)


@pytest.mark.parametrize("on_a_side_stream", [False, True])
def test_steps_of_changing_size_are_exact_on_whole_tensors(on_a_side_stream):
    def train(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
        for image in images:
            optimizer.zero_grad()
            step(model, image)
            optimizer.step()
        return {name: tensor.cpu() for name, tensor in model.state_dict().items()}

    # Tensors that grow from layer to layer do not fit the gaps that earlier ones leave.
    widths = [3, *range(6, 22)]
    layers = [(nn.Conv2d(a, b, 1), nn.BatchNorm2d(b), nn.SiLU()) for a, b in pairwise(widths)]
    model = nn.Sequential(*chain(*layers)).to(DEVICE, torch.float64)
    images = [randn(1, 3, side, 384) for side in (352, 384, 320)]
    want = train(copy.deepcopy(model))
    torch.cuda.synchronize()
    stream = torch.cuda.Stream() if on_a_side_stream else None
    with bounded() as run, torch.cuda.stream(stream):
        got = train(model)
        largest = max(segment["total_size"] for segment in torch.cuda.memory_snapshot())
        # Small tensors have segments of their own, for which the large one must make way.
        small = [torch.empty(MIB // 2, dtype=torch.uint8, device=DEVICE) for _ in range(256)]
        del small
    torch.testing.assert_close(got, want, **CLOSE)
    assert run.report().recomputed_bytes
    assert not run.report().ops_tiled
    assert on_a_side_stream or largest > LIMIT // 2


@pytest.mark.parametrize("benchmark", [False, True])
def test_cudnn_workspaces_stay_within_the_limit(benchmark):
    model, image = network(torch.float32), torch.randn(1, 3, 1280, 1280)
    with torch.backends.cudnn.flags(enabled=True, benchmark=benchmark, allow_tf32=False):
        twin = copy.deepcopy(model)
        with bounded() as run:
            got = step(model, image)
        want = step(twin, image)
    assert_tiled(run.report(), "convolution cudnn_batch_norm|miopen_batch_norm")
    assert distance(got, want) < 1e-3


def test_timestamps_measure_the_kernels_between_them():
    x = torch.ones(1024, 1024, device=DEVICE)
    with fullres.budget("1GiB", device=DEVICE):
        (x @ x).sum().item()
        timestamp = engine().backend.timestamp
        first, second = timestamp(), timestamp()
        for _ in range(8):
            x @ x
        third = timestamp()
        torch.cuda.synchronize()
    assert third.query()
    assert second.elapsed_time(third) > first.elapsed_time(second) >= 0


def test_the_allocator_is_uncapped_after_the_exit():
    with bounded():
        torch.ones(8, device=DEVICE)
    assert torch.ones(4 * LIMIT, dtype=torch.uint8, device=DEVICE)[-1].item() == 1


def test_an_input_that_exceeds_the_limit_at_entry_spills():
    x = torch.ones(4 * LIMIT // 4, device=DEVICE)
    with fullres.budget(2 * LIMIT, device=DEVICE):
        total = (x * 2).sum(dtype=torch.float64).item()
        assert is_virtual(x)
    assert total == 2 * len(x)
    assert x.min().item() == x.max().item() == 1


@pytest.mark.parametrize("pinned", [False, True])
def test_a_tensor_larger_than_the_budget_goes_there_and_back(pinned):
    image = torch.randn(3, 6144, 8192, pin_memory=pinned)
    want = image * 2
    with bounded():
        there = image.to(DEVICE, non_blocking=True)
        assert is_virtual(there)
        image.zero_()  # as a loader that reuses its buffer would
        got = (there * 2).cpu()
        del there
    assert torch.equal(got, want)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_with_a_scaler_is_as_accurate_as_plain(dtype):
    if dtype == torch.bfloat16 and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("needs a card with bfloat16")
    model, image = network(torch.float32), torch.randn(2, 3, 192, 192, device=DEVICE)

    def scaled_step(model):
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler(DEVICE)
        with torch.autocast(DEVICE, dtype):
            loss = model(image).float().square().mean() / 16
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return gradients(model), scaler.get_scale()

    exact = copy.deepcopy(model).double()
    (exact(image.double()).square().mean() / 16).backward()
    want, want_scale = scaled_step(copy.deepcopy(model))
    with tiled(256 * KIB, room=MIB, **ROOMY) as run:
        got, got_scale = scaled_step(model)
    assert_tiled(run.report(), "convolution_backward *batch_norm_backward")
    assert got_scale == want_scale
    assert distance(got, gradients(exact)) < 3 * distance(want, gradients(exact))


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(("width", "chunked"), [(2048, True), (2047, False)])
def test_dropout_masks_are_those_of_plain_cuda(layout, dtype, width, chunked):
    x = in_layout(torch.ones(1, 3, 2049, width, dtype=dtype, device=DEVICE), layout)

    def draw():
        torch.manual_seed(3)
        return F.dropout(x + 1, 0.25) != 0, torch.rand(4, device=DEVICE)

    want = draw()
    with tiled(4 * MIB, **ROOMY) as run:
        got = draw()
    assert not (chunked and has_philox()) or "native_dropout" in run.report().ops_tiled
    assert all(map(torch.equal, got, want))


@pytest.mark.parametrize("draw", [torch.rand, torch.randn])
def test_a_random_tensor_larger_than_the_budget_is_that_of_plain_cuda(draw):
    if not has_philox():
        pytest.skip("this generator's stream cannot be drawn in chunks")

    def numbers():
        torch.manual_seed(3)
        return draw(100_000_003, device=DEVICE).cpu(), torch.rand(4, device=DEVICE).cpu()

    want = numbers()
    with bounded():
        got = numbers()
    assert all(map(torch.equal, got, want))


def test_a_users_side_stream_is_respected():
    model, image = network(torch.float64), randn(2, 3, 128, 128)
    want = step(copy.deepcopy(model), image)
    side, main = torch.cuda.Stream(), torch.cuda.current_stream()
    with tiled(256 * KIB, room=MIB, **ROOMY):
        with torch.cuda.stream(side):
            torch.cuda._sleep(200_000_000)  # whoever does not wait for this stream overtakes it
            prefetched = image.to(DEVICE, non_blocking=True).neg()
        main.wait_stream(side)
        prefetched.record_stream(main)
        x = prefetched.neg()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            got = step(model, x)
    torch.testing.assert_close(got, want, **CLOSE)


@pytest.mark.parametrize("how", ["fused", "foreach"])
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
def test_optimisers_work_on_spilled_state(kind, how):
    model = nn.Sequential(*[nn.Linear(512, 512) for _ in range(4)]).to(DEVICE, torch.float64)
    x = randn(256, 512, device=DEVICE)

    def train(model):
        optimizer = kind(model.parameters(), lr=0.01, weight_decay=0.1, **{how: True})
        for _ in range(3):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
        return model.state_dict()

    want = train(copy.deepcopy(model))
    with tiled(256 * KIB, room=0, **ROOMY) as run:
        got = train(model)
    assert run.report().spilled_bytes
    torch.testing.assert_close(got, want, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("kernel", ["FLASH", "EFFICIENT", "CUDNN"])
def test_fused_attention(kernel):
    inputs = [torch.randn(8, 4, 128, 64, device=DEVICE).half() for _ in range(3)]

    def attention(q, k, v):
        with sdpa_kernel(getattr(SDPBackend, f"{kernel}_ATTENTION")):
            return F.scaled_dot_product_attention(q, k, v).float()

    try:
        attention(*inputs)
    except RuntimeError:
        pytest.skip("this card lacks the kernel")
    ops = f"*{kernel.lower()}_attention *{kernel.lower()}_attention_backward"
    check(attention, *inputs, ops=ops, tile=512 * KIB, device=DEVICE, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_cudnn_batch_norm_saves_what_the_rule_does(layout, dtype):
    """Either of the two may run the forward pass for the other's backward pass."""
    x = in_layout(torch.randn(4, 32, 64, 64, dtype=dtype, device=DEVICE), layout)
    weight = torch.ones(32, device=DEVICE)
    _, mean, rstd, reserve = torch.cudnn_batch_norm(x, weight, weight, None, None, True, 0.1, 1e-5)
    var, want = torch.var_mean(x.float(), (0, 2, 3), correction=0)
    torch.testing.assert_close((mean, rstd), (want, (var + 1e-5).rsqrt()), rtol=1e-3, atol=1e-3)
    assert not reserve.numel()
