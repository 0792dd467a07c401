"""Axes are written as they are, or asked for."""

from pathlib import Path

import numpy as np
import pytest
import torch
from images import pixels

import fullres
from fullres.errors import UsageError
from fullres.io.geometry import Geometry
from fullres.io.writers.axes import name_axes

ASKS = None


def letters(shape, like=None, is_volume=False):
    tensor = torch.empty(shape, device="meta")
    try:
        return name_axes(Path("a.tif"), tensor, None, like, is_volume, False).letters
    except UsageError as error:
        return ASKS if "Name them, as in axes=" in str(error) else error


@pytest.mark.parametrize(
    ("shape", "axes"),
    [((40, 50), "YX"), ((40, 50, 3), "YXS"), ((40, 50, 1), "YXS"), ((3, 40, 50), "CYX"),
     ((1, 3, 40, 50), "TCYX"), ((1, 40, 50, 3), "TYXS"), ((1, 1, 1, 1, 40, 50), "TCZYX"),
     ((40, 50, 6), ASKS), ((7, 40, 50), ASKS), ((7, 2, 40, 50), ASKS), ((2, 7, 40, 50), ASKS),
     ((5, 7, 2, 40, 50), ASKS), ((7, 40, 50, 3), ASKS), ((1, 1, 7, 40, 50), ASKS)],
)  # fmt: skip
def test_from_the_shape_alone(shape, axes):
    assert letters(shape) == axes


@pytest.mark.parametrize(
    ("shape", "axes"),
    [((7, 40, 50), "ZYX"), ((2, 7, 40, 50), "CZYX"), ((7, 40, 50, 3), "ZYXS"),
     ((7, 2, 40, 50), ASKS), ((3, 2, 40, 50), ASKS), ((3, 1, 40, 50), ASKS)],
)  # fmt: skip
def test_with_three_pixel_sizes(shape, axes):
    assert letters(shape, is_volume=True) == axes


SOURCES = {
    ("YXS", (512, 640, 3)): {
        (128, 160): "YX", (256, 256): "YX", (1, 9, 512, 640): "CYX", (3, 512, 640): "CYX",
        (128, 160, 6): "YXS", (512, 640, 1): "YXS", (64, 16, 20): "CYX", (640, 512): ASKS,
        (2, 5, 512, 640): ASKS,
    },
    ("YXS", (512, 512, 3)): {
        (3, 512, 512): "CYX", (16, 32, 32): "CYX", (32, 32, 768): "YXS", (32, 32, 32): ASKS,
    },
    ("TZCYX", (5, 7, 2, 40, 50)): {
        (5, 7, 2, 40, 50): "TZCYX", (5, 2, 7, 40, 50): "TCZYX", (5, 7, 20, 25): "TZYX",
        (7, 40, 50): "ZYX", (5, 7, 9, 40, 50): "TZCYX", (5, 9, 7, 40, 50): "TCZYX",
        (9, 40, 50): ASKS,
    },
    ("ZCYX", (3, 3, 40, 50)): {(3, 3, 20, 25): "ZCYX", (3, 40, 50): ASKS},
    ("ZYX", (30, 40, 50)): {
        (15, 20, 25): "ZYX", (60, 40, 50): "ZYX", (64, 64, 64): "ZYX", (2, 30, 40, 50): "CZYX",
        (40, 50, 30): "YXZ", (50, 40, 30): "XYZ", (40, 50): "YX", (3, 40, 50): ASKS,
    },
    ("XYZ", (64, 64, 64)): {(32, 32, 32): "XYZ", (1, 3, 64, 64, 64): "CXYZ"},
    ("XYZ", (50, 40, 30)): {(30, 40, 50): "ZYX", (25, 20, 30): "XYZ", (30, 50, 40): "ZXY"},
    ("TCZYX", (1, 3, 1, 40, 50)): {(1, 1, 1, 40, 50): "TCZYX", (40, 50): "YX"},
    ("QYX", (7, 40, 50)): {(7, 40, 50): ASKS, (40, 50): "YX"},
}  # fmt: skip


@pytest.mark.parametrize(("axes", "shape"), SOURCES)
def test_from_the_source(axes, shape):
    like, results = (
        fullres.ImageInfo(shape, torch.uint8, axes, (), (), Geometry()),
        SOURCES[axes, shape],
    )
    assert {result: letters(result, like) for result in results} == results


@pytest.mark.parametrize("name", ["b.ome.tif", "b.zarr"])
def test_a_hyperstack_keeps_its_axes_and_sizes(tmp_path, name):
    tifffile, values = pytest.importorskip("tifffile"), pixels(5, 7, 2, 40, 50)
    pytest.importorskip("zarr")
    about = {"axes": "TZCYX", "unit": "um", "spacing": 3, "finterval": 60}
    tifffile.imwrite(tmp_path / "a.tif", values, imagej=True, resolution=(4, 2), metadata=about)
    fullres.imwrite(tmp_path / name, values[..., ::2, ::2], like=tmp_path / "a.tif")
    info = fullres.iminfo(tmp_path / name)
    assert (info.axes, info.pixel_size, info._geometry.interval) == ("TZCYX", (3, 1, 0.5), 60)
    np.testing.assert_array_equal(fullres.imread(tmp_path / name), values[..., ::2, ::2])


@pytest.mark.parametrize(
    ("given", "axes", "order"),
    [("zyx", "ZYX", (0, 1, 2)), ("YXC", "YXS", (0, 1, 2)), ("XYZ", "ZYX", (2, 1, 0))],
)
def test_axes_that_are_given(tmp_path, given, axes, order):
    tifffile, values = pytest.importorskip("tifffile"), pixels(5, 9, 7)
    fullres.imwrite(tmp_path / "a.tif", values, axes=given)
    with tifffile.TiffFile(tmp_path / "a.tif") as file:
        assert file.series[0].axes == axes
        np.testing.assert_array_equal(file.asarray(), values.transpose(order))


def test_a_tensor_is_no_source(tmp_path):
    with pytest.raises(UsageError, match="does not know the file that it came from"):
        fullres.imwrite(tmp_path / "a.tif", torch.ones(9, 9), like=torch.ones(9, 9))
