"""Pixels, files and a network for the tests of `imread` and `imwrite`."""

import numpy as np
import pytest
import torch
from harness import is_virtual, tiled
from torch import nn

import fullres
from fullres.memory.chunk_cache import CACHE


def pixels(*shape, dtype="u1"):
    values = np.random.default_rng(0).integers(0, 250, shape)
    dtype = np.dtype(dtype)
    return (values / 7 if dtype.kind == "f" else values * 128 ** (dtype.itemsize > 1)).astype(dtype)


def save_tiff(path, values, **options):
    tifffile = pytest.importorskip("tifffile")
    tifffile.imwrite(path, values, **{"tile": (64, 64), "compression": "zlib"} | options)
    return path


# OpenSlide takes a TIFF with these tags for a slide of Trestle's, whose tiles may overlap.
TRESTLE = {"software": "MedScan", "description": "OverlapsXY=0 0 0 0", "metadata": None}


def assert_same(tensor, array):
    """The values, the shape and the type are equal, whatever the array's byte order."""
    got, want = tensor.cpu().numpy(), np.asarray(array)
    np.testing.assert_array_equal(got, want.astype(want.dtype.newbyteorder("=")), strict=True)


def check(source, want, level=0, **choice):
    """It reads as `want`, whole and cropped, in a budget and outside, and `iminfo` agrees."""
    info = fullres.iminfo(source, level, **choice)
    assert (info.shape, len(info.axes)) == (want.shape, want.ndim)
    assert_same(fullres.imread(source, level, **choice), want)
    crop = tuple(slice(n // 3, n - n // 4) for n in want.shape)
    with tiled("8KiB"):
        image = fullres.imread(source, level, **choice)
        assert type(image) is torch.Tensor
        assert image.dtype == info.dtype
        assert is_virtual(image)
        assert_same(image[crop].clone(), want[crop])
        assert_same(image, want)
    return info


def as_input(image):
    return image.permute(2, 0, 1)[None].double() / 255


class SmallUNet(nn.Module):
    def __init__(self, norm=nn.BatchNorm2d):
        super().__init__()
        self.down, self.bottom, self.merge = (
            nn.Sequential(nn.Conv2d(a, b, 3, padding=1), norm(b), nn.ReLU())
            for a, b in [(3, 4), (4, 6), (10, 2)]
        )
        self.double()

    def forward(self, x):
        skip = self.down(x)
        low = self.bottom(nn.functional.max_pool2d(skip, 2))
        up = nn.functional.interpolate(low, skip.shape[2:], mode="bilinear")
        return self.merge(torch.cat([skip, up], 1))


def augmented(image):
    x = image.permute(2, 0, 1)[:, 7:, 5:-9].float().flip(-1).rot90(1, (1, 2)) / 255
    return x.sub_(torch.tensor([0.5, 0.4, 0.3]).view(3, 1, 1)).div_(0.25)


class Slides(torch.utils.data.Dataset):
    """Takes paths and open images. A sample also says how many bytes of chunks its process has."""

    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        item = self.items[index]
        return augmented(item if torch.is_tensor(item) else fullres.imread(item)), CACHE._nbytes


def with_sum(batch):
    return batch[0], batch[0].sum().item()
