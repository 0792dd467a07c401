"""From file to file: exact values, each chunk decoded about once, and nothing stored."""

import numpy as np
import pytest
import torch
from fresh_process import linux, measured
from harness import CLOSE, assert_tiled, engine, is_virtual, outputs_and_gradients, tiled
from images import SmallUNet, as_input, assert_same, pixels, save_tiff
from torch import nn
from torch.nn import functional as F

import fullres
from fullres.memory import file_data
from fullres.memory.chunk_cache import CACHE
from fullres.runtime.regions import Regions


@pytest.fixture
def slide(tmp_path):
    return save_tiff(tmp_path / "slide.tif", values := pixels(150, 203, 3)), torch.tensor(values)


@pytest.fixture(params=["one tile", "pipeline"])
def small_regions(monkeypatch, request):
    """Makes regions small, whatever that costs, and lists those of each pass."""
    regions, each = [], Regions._each

    def listing(runner, goal, size, boxes):
        regions.append(boxes)
        return each(runner, goal, size, boxes)

    monkeypatch.setattr("fullres.io.writers.pyramid.TILE", 24)
    monkeypatch.setattr("fullres.planner.regions._MOST_REPEATED", float("inf"))
    monkeypatch.setattr("fullres.planner.regions._MOST_TILES", 2)
    most = 1 << 40 if request.param == "one tile" else 0
    monkeypatch.setattr("fullres.runtime.executor.region_bytes", lambda costs: most)
    monkeypatch.setattr("fullres.dispatch.files.unbounded.TILE", 1 << 14)  # for the host's ops
    monkeypatch.setattr("fullres.dispatch.files.unbounded.engines", {})
    monkeypatch.setattr(Regions, "_each", listing)
    return regions


def weights(*shape, like):
    return torch.arange(np.prod(shape), dtype=like.dtype, device=like.device).sin().view(shape)


FUNCTIONS = {
    "strides": lambda x: F.conv2d(x, weights(4, 3, 5, 3, like=x), None, (2, 1), 3, 2),
    "transposed": lambda x: F.conv_transpose2d(
        x[..., :60], weights(3, 2, 3, 3, like=x), None, 2, 1
    ),
    "mirror images": lambda x: (y := x.sin()) + F.avg_pool2d(y.flip(2, 3), 3, 1, 1),
    "pads": lambda x: F.pad(F.pad(x, (60, 9, 3, 70)), (5, 6, 7, 8), "reflect"),
    "statistics": lambda x: ((x - x.mean()) / x.std((2, 3), keepdim=True)).softmax(1),
    "a whole axis": lambda x: x.cumsum(3).transpose(2, 3),
    "reshapes": lambda x: F.pixel_unshuffle(x[..., :200], 2).argmax(1),
    "a write": lambda x: [y := x.clone(), y[..., 40:90, ::3].mul_(2)][0],
    "the file itself": lambda x: x[0, :, 7:, ::2],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_regions_give_the_values_of_the_whole(tmp_path, slide, small_regions, name, device):
    want = FUNCTIONS[name](as_input(slide[1]).to(device))
    with tiled("32KiB", device=device):
        fullres.imwrite(
            tmp_path / "a.npy", FUNCTIONS[name](as_input(fullres.imread(slide[0])).to(device))
        )
    assert len(small_regions[-1]) > 3
    torch.testing.assert_close(torch.tensor(np.load(tmp_path / "a.npy")), want.cpu(), **CLOSE)


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, nn.InstanceNorm2d])
def test_a_unet_has_no_seams(tmp_path, slide, small_regions, norm, device):
    model = SmallUNet(norm).eval().to(device)
    want = model(as_input(slide[1].to(device))).detach().cpu()
    with tiled("32KiB", device=device) as run:
        fullres.imwrite(tmp_path / "a.npy", model(as_input(fullres.imread(slide[0]).to(device))))
    assert_tiled(run.report(), "convolution")
    assert len(small_regions[-1]) > 3
    torch.testing.assert_close(torch.tensor(np.load(tmp_path / "a.npy")), want, **CLOSE)


@pytest.mark.parametrize("tile", ["32KiB", None])
def test_gradients_are_those_of_the_image_in_memory(slide, tile, device):
    model = SmallUNet().to(device)

    def gradients(image):
        return torch.autograd.grad(
            model(as_input(image).to(device)).sin().mean(), model.parameters()
        )

    want = gradients(slide[1])
    with fullres.budget("1GiB", tile=tile, device=device):
        got = gradients(fullres.imread(slide[0]))
    torch.testing.assert_close(got, want, **CLOSE)


def with_linear_layer():
    return nn.Sequential(SmallUNet(nn.Identity), nn.Linear(203, 5), nn.Dropout(0.1)).double()


@pytest.mark.parametrize(
    ("make", "passes"),
    [
        (lambda: SmallUNet(nn.Identity), 2),
        (lambda: SmallUNet().eval(), 2),
        (lambda: nn.Sequential(SmallUNet(nn.Identity), nn.BatchNorm2d(2).double()), 1),
        (with_linear_layer, 2),
    ],
)
def test_a_step_by_regions_has_the_same_gradients(
    slide, small_regions, monkeypatch, make, passes, device
):
    monkeypatch.setattr("fullres.planner.checkpoints._HUGE", 0)
    monkeypatch.setattr("fullres.planner.checkpoints._PASSES", float("inf"))
    model = make().to(device)

    def step(image):
        torch.manual_seed(0)
        x = as_input(image.to(device))
        y = model(torch.cat([x, x.flip(2)]))
        loss = y.sin().mean() + y.softmax(1)[:, 0].sum() / y.square().sum()
        return loss, torch.autograd.grad(loss, model.parameters())

    want = step(slide[1])
    with tiled("256KiB", device=device, limit="1GiB"):
        got = step(fullres.imread(slide[0]))
    assert len(small_regions) == passes
    assert all(len(regions) > 3 for regions in small_regions)
    torch.testing.assert_close(got, want, **CLOSE)


def test_an_image_may_have_a_gradient_itself(slide):
    want = outputs_and_gradients(torch.sin, [as_input(slide[1])])
    with tiled("32KiB"):
        got = outputs_and_gradients(torch.sin, [as_input(fullres.imread(slide[0]))])
    torch.testing.assert_close(got, want, **CLOSE)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    values = np.tile(pixels(500, 500, 3), (6, 8, 1))
    path = tmp_path_factory.mktemp("large") / "slide.tif"
    return save_tiff(path, values, tile=(256, 256), compression=None), values


@pytest.mark.gpu
@pytest.mark.parametrize("named", ["cuda", None])
def test_an_image_stays_in_its_file_on_its_way_to_a_gpu(large, decoded, named):
    with fullres.budget("96MiB", device=named):
        image = fullres.imread(large[0])
        x = (image.permute(2, 0, 1)[None].float() / 255).pin_memory().to("cuda", non_blocking=True)
        assert type(image) is type(x) is torch.Tensor
        assert is_virtual(x)
        assert not decoded
        assert_same(x[0, :, 9:99, 5:55], large[1][9:99, 5:55].transpose(2, 0, 1) / np.float32(255))
        assert "tensor([[[" in repr(image)
        assert image[5, 6].tolist() == large[1][5, 6].tolist()
    assert len(decoded) < 9


def test_a_pass_decodes_each_chunk_once_and_stores_nothing(tmp_path, large, decoded):
    with fullres.budget("128MiB", device="cpu") as run:
        x = fullres.imread(large[0]).permute(2, 0, 1)[None].float()
        mask = F.max_pool2d(x, 3, 1, 1)[0, 0] > 200
        fullres.imwrite(tmp_path / "mask.npy", mask)
        assert sum(decoded.values()) <= 1.15 * len(decoded)
        decoded.clear()
        assert x.sum(dtype=torch.float64) == large[1].sum()
        assert max(decoded.values()) == 1
        decoded.clear()
    assert not decoded  # not even for the tensors that outlive the budget
    assert not run.report().spilled_bytes
    assert_same(mask[1000:1100].clone(), np.load(tmp_path / "mask.npy")[1000:1100])


@pytest.mark.parametrize("rows", [16, 3000])
def test_chunks_that_do_not_suit_the_tiles_are_not_decoded_for_each(tmp_path, large, decoded, rows):
    values = large[1][:, :2000, 0]
    path = save_tiff(tmp_path / "strips.tif", values, tile=None, rowsperstrip=rows)
    with tiled("1MiB", limit="256MiB"), CACHE.sized(1 << 20, CACHE.folder):
        image = fullres.imread(path)
        for left in range(0, 2000, 200):
            assert_same(image[:, left : left + 200].clone(), values[:, left : left + 200])
    assert max(decoded.values()) == 1


def test_a_slow_codec_is_not_decoded_in_every_pass(large, decoded, monkeypatch):
    monkeypatch.setattr(file_data, "_SLOW", float("inf"))
    with fullres.budget("64MiB", device="cpu"):
        image = fullres.imread(large[0])
        assert [int(image.amax()) for _ in range(5)] == [large[1].max()] * 5
    assert max(decoded.values()) == 3


def test_one_strip_beyond_the_budget_is_refused(tmp_path):
    values = np.zeros((8000, 8000), np.uint8)
    path = save_tiff(tmp_path / "strip.tif", values, tile=None, rowsperstrip=8000)
    with fullres.budget("64MiB", device="cpu"), pytest.raises(fullres.BudgetError):
        fullres.imread(path).sum()


def test_a_pass_that_the_spill_folder_cannot_hold_is_refused_at_once(large, decoded):
    model = nn.Sequential(nn.Conv2d(3, 16, 9), nn.Conv2d(16, 16, 9), nn.InstanceNorm2d(16))
    with fullres.budget("256MiB", device="cpu", disk_limit="64MiB"):
        with pytest.raises(fullres.SpillError, match="This step needs at least"):
            model(fullres.imread(large[0]).permute(2, 0, 1)[None].float())
        assert not engine().pool.spilled
    assert not decoded


@linux
@pytest.mark.slow
def test_a_slide_of_twice_the_budget_stays_inside_it(tmp_path):
    rows = (np.full((512, 512, 3), n % 200, np.uint8) for n in range(20 * 28))
    save_tiff(tmp_path / "slide.tif", rows, shape=(10240, 14336, 3), dtype="u1", tile=(512, 512))
    spilled, growth = measured(f"""
        with budget("192MiB", device="cpu") as run, torch.no_grad():
            x = fullres.imread({str(tmp_path / "slide.tif")!r}).permute(2, 0, 1)[None] / 255
            logits = nn.Conv2d(3, 2, 3, 2, 1)(x)
            fullres.imwrite({str(tmp_path / "mask.ome.tif")!r}, logits[0, 0] > 0)
        print(run.report().spilled_bytes)
    """)
    assert not spilled
    assert growth < 192
