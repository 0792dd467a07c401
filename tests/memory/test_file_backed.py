"""A mapped file takes no part of the budget, however large it is."""

import sys

import numpy as np
import pytest
import torch
from fresh_process import linux, measured
from harness import CLOSE, assert_tiled, engine, randn

import fullres
from fullres.dispatch.pytorch import torch_private
from fullres.memory.file_backed import is_file_backed
from fullres.sizes import MIB

pytestmark = pytest.mark.skipif(sys.platform == "darwin", reason="macOS is not asked")


@pytest.mark.parametrize("opened", ["before", "inside"])
def test_a_crop_of_a_mapped_file_trains(tmp_path, opened):
    pixels = np.memmap(tmp_path / "slide.bin", np.uint8, "w+", shape=(1, 3, 12000, 12000))
    pixels[..., :200, :200] = np.random.default_rng(0).integers(256, size=(3, 200, 200))
    weight = randn(4, 3, 3, 3).requires_grad_()

    def gradient(slide):
        loss = torch.conv2d(slide[..., :200, :200].double(), weight, stride=4).sin().mean()
        return torch.autograd.grad(loss, weight)

    want = gradient(torch.from_numpy(pixels))
    slide = torch.from_numpy(pixels) if opened == "before" else None
    with fullres.budget("256MiB", device="cpu", tile="64KiB") as run:
        got = gradient(torch.from_numpy(pixels) if slide is None else slide)
    assert_tiled(run.report(), "convolution")
    assert run.report().peak_bytes < 256 * MIB
    torch.testing.assert_close(got, want, **CLOSE)


@pytest.mark.skipif(not torch_private.CAN_SWAP, reason="older PyTorch cannot map a storage")
def test_a_large_result_of_one_budget_does_not_fill_the_next():
    with fullres.budget("128MiB", device="cpu"):
        kept = torch.arange(6000.0)[:, None] + torch.arange(6000.0)
    with fullres.budget("128MiB", device="cpu"):
        assert engine().pool.held < 64 * MIB
        assert kept[-1].sum(dtype=torch.float64) == 6000 * 5999 * 1.5


def test_other_memory_is_not_taken_for_a_file():
    tensors = [torch.empty(4 * MIB), torch.from_numpy(np.empty(4 * MIB))]
    tensors += [torch.empty(4 * MIB).share_memory_()] if sys.platform == "linux" else []
    assert not any(is_file_backed(tensor.untyped_storage()) for tensor in tensors)


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize("mode", ["r", "r+", "c"])
def test_a_mapped_array_is_read_in_place(tmp_path, mode):
    values = np.random.default_rng(0).integers(256, size=(3, 2000, 3000), dtype=np.uint8)
    np.save(tmp_path / "slide.npy", values)
    pixels = np.load(tmp_path / "slide.npy", mode)
    if mode != "r":
        pixels[1, 5] = values[1, 5] = 7
    with fullres.budget("64MiB", device="cpu"):
        x = torch.from_numpy(pixels).double()
        assert not engine().pool.resident + engine().pool.away
        assert [x.sum(), x.amax(2).sum()] == [values.sum(), values.max(2).sum()]
        del x
    assert (pixels == values).all()


def test_a_write_to_a_mapped_array_never_changes_a_result(tmp_path):
    pixels = np.memmap(tmp_path / "slide.bin", np.uint8, "w+", shape=(3, 2000, 3000))
    with fullres.budget("64MiB", device="cpu"):
        slide = torch.from_numpy(pixels)
        zeros = slide.double()
        slide[0, 0, 0] = 1
        assert zeros.sum() == 0
        one = slide.double()
        assert one.sum() == 1
        pixels[2, 1000, 5] = 1
        assert slide.double().sum() == 2
        with pytest.raises(fullres.FullresError, match="memory-mapped array was changed"):
            one.sum()
        del zeros, one


@pytest.mark.heavy
@linux
@pytest.mark.slow
def test_the_pages_of_a_mapped_array_do_not_stay_resident(tmp_path):
    np.save(tmp_path / "slide.npy", np.ones((12000, 12000, 3), np.uint8))
    total, mapped, growth = measured(f"""
        import numpy
        slide = torch.from_numpy(numpy.load({str(tmp_path / "slide.npy")!r}, "r"))
        with budget("128MiB", device="cpu"):
            print((slide / 4).sum(dtype=torch.float64).item(), status("RssFile") - files)
    """)
    assert total == 12000 * 12000 * 3 / 4
    assert mapped + growth < 128
