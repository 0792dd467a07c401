"""GeoTIFFs equal what rasterio reads, and a result lies on its source."""

import numpy as np
import pytest
import torch
from harness import tiled
from images import assert_same, check, pixels

import fullres
from fullres.errors import UsageError

rasterio = pytest.importorskip("rasterio")
WHERE = {"crs": "EPSG:32618", "transform": rasterio.Affine(10, 0, 3e5, 0, -10, 45e5)}


def save(path, bands, **options):
    count, height, width = bands.shape
    size = {"count": count, "height": height, "width": width, "dtype": bands.dtype}
    with rasterio.open(path, "w", **size, **{"driver": "GTiff"} | WHERE | options) as file:
        file.write(bands)
    return path


@pytest.mark.parametrize(
    ("missing", "options"),
    [(np.nan, {"compress": "lerc"}), (float(np.finfo("f4").min), {"sparse_ok": True})],
)
def test_missing_values(tmp_path, missing, options):
    values = pixels(1, 300, 280, dtype="f4")
    values[0, :260, :260] = missing
    path = save(tmp_path / "a.tif", values, nodata=missing, tiled=True, **options)
    info = check(path, values[0])
    np.testing.assert_equal(info.nodata, missing)
    assert (info.crs, info.transform) == (WHERE["crs"], WHERE["transform"])
    assert (info.pixel_size, info.unit) == ((10, 10), "m")


@pytest.mark.parametrize("interleave", ["pixel", "band"])
def test_bands_and_overviews(tmp_path, interleave):
    path = save(tmp_path / "a.tif", pixels(6, 120, 150, dtype="u2"), interleave=interleave)
    with rasterio.open(path, "r+") as file:
        file.build_overviews([3, 15])
    with rasterio.open(path, overview_level=0) as file:
        bands, transform = file.read(), file.transform
    info = check(path, bands if interleave == "band" else bands.transpose(1, 2, 0), pixel_size=30)
    assert (info.transform, len(info.levels)) == (transform, 3)
    fullres.imwrite(tmp_path / "b.tif", fullres.imread(path, 1), like=path)
    with rasterio.open(tmp_path / "b.tif") as file:
        np.testing.assert_array_equal(file.read(), bands)
        assert file.transform == transform


def test_a_jpeg_2000_map_keeps_its_values_and_position(tmp_path):
    values = pixels(1, 60, 70, dtype="u2")
    options = {"driver": "JP2OpenJPEG", "nbits": 15, "reversible": True, "quality": 100}
    assert check(save(tmp_path / "a.jp2", values, **options), values[0]).crs == WHERE["crs"]


def test_a_result_is_cloud_optimised_and_covers_its_source(tmp_path):
    scene = save(tmp_path / "a.tif", pixels(4, 60, 55), nodata=0)
    classes = torch.from_numpy(pixels(1200, 1100) % 2 * 9)
    for _ in range(2):  # It may replace itself.
        with tiled("256KiB"):
            fullres.imwrite(tmp_path / "b.tif", classes[None] + 0, like=scene)
    with rasterio.open(scene) as source, rasterio.open(tmp_path / "b.tif") as result:
        assert (result.crs, result.bounds, result.nodata) == (source.crs, source.bounds, None)
        assert result.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
        assert_same(classes, result.read(1))
    assert fullres.imread(tmp_path / "b.tif", -1).unique().tolist() == [0, 9]


def test_a_fourth_band_is_not_transparency(tmp_path):
    scene = save(tmp_path / "a.tif", pixels(4, 60, 55), photometric="minisblack", nodata=0)
    fullres.imwrite(tmp_path / "b.tif", fullres.imread(scene), like=scene)
    with rasterio.open(tmp_path / "b.tif") as file:
        assert rasterio.enums.ColorInterp.alpha not in file.colorinterp
        assert file.nodata == 0


@pytest.mark.parametrize(
    ("nodata", "dtype", "given", "kept"),
    [(-9999, torch.float32, None, -9999), (-9999, torch.uint8, None, None),
     (0, torch.float32, None, np.nan), (0, torch.int16, None, None), (0, torch.uint8, 255, 255)],
)  # fmt: skip
def test_a_missing_value_is_kept_unless_a_result_may_mean_it(tmp_path, nodata, dtype, given, kept):
    scene = save(tmp_path / "a.tif", pixels(1, 20, 30, dtype="i2"), nodata=nodata)
    fullres.imwrite(tmp_path / "b.tif", torch.zeros(20, 30, dtype=dtype), like=scene, nodata=given)
    np.testing.assert_equal(fullres.iminfo(tmp_path / "b.tif").nodata, kept)


def test_control_points_are_scaled(tmp_path):
    corners = [(0, 0, 5, 5), (0, 30, 6, 5), (20, 0, 5, 4)]
    points = [rasterio.control.GroundControlPoint(*each) for each in corners]
    scene = save(tmp_path / "a.tif", pixels(1, 20, 30), transform=None, gcps=points)
    fullres.imwrite(tmp_path / "b.tif", torch.zeros(10, 15), like=scene)
    with rasterio.open(tmp_path / "b.tif") as file:
        assert [(p.row * 2, p.col * 2, p.x, p.y) for p in file.gcps[0]] == corners


@pytest.mark.parametrize(
    ("options", "words"),
    [({"nodata": -1}, "no value of uint8"), ({"pixel_size": 1}, "give no pixel_size")],
)
def test_arguments_that_contradict_the_map(tmp_path, options, words):
    scene = save(tmp_path / "a.tif", pixels(1, 20, 30))
    with pytest.raises(UsageError, match=words):
        fullres.imwrite(tmp_path / "b.tif", pixels(20, 30), like=scene, **options)
