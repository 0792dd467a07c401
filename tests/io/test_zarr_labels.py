"""Labels go into an OME-Zarr on the levels of its scan, and nothing else in it changes."""

import numpy as np
import pytest
import torch
from images import assert_same, check, pixels

import fullres
from fullres.errors import ImageFileError, UsageError
from fullres.io.ngff import attributes

zarr = pytest.importorskip("zarr")
SPACE = [{"name": name, "type": "space", "unit": "nanometer"} for name in "zyx"]
AXES = [{"name": "c", "type": "channel"}, *SPACE]
STEPS = [(1, 1), (1, 3), (2, 6)]  # along Z, and in the plane


def save_scan(path, version=2):
    group, values, datasets = zarr.open_group(path, zarr_format=version), pixels(2, 4, 600, 90), []
    for number, (z, step) in enumerate(STEPS):
        group.create_array(f"s{number}", data=values[:, ::z, ::step, ::step])
        scale = {"type": "scale", "scale": [1, 900 * z, 200 * step, 200 * step]}
        shift = {"type": "translation", "translation": [0, 0, 5000, -300]}
        datasets.append({"path": f"s{number}", "coordinateTransformations": [scale, shift]})
    about = {"multiscales": [{"axes": AXES, "datasets": datasets}]}
    group.attrs.update(about if version == 2 else {"ome": about | {"version": "0.5"}})
    return path


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def frames(group):
    (scale,) = attributes(group)["multiscales"]
    return scale["axes"], [each["coordinateTransformations"] for each in scale["datasets"]]


@pytest.mark.parametrize("version", [2, 3])
def test_labels_lie_on_their_scan(tmp_path, version):
    scan, labels = save_scan(tmp_path / "a.ome.zarr", version), pixels(4, 600, 90, dtype="i4")
    before = contents(scan)
    for name in "nuclei", "cells", "nuclei":
        fullres.imwrite(scan / "labels" / name, labels)
    assert contents(scan).items() > before.items()
    group = zarr.open_group(scan, mode="r")
    assert attributes(group["labels"])["labels"] == ["nuclei", "cells"]
    assert "image-label" in attributes(group["labels/nuclei"])
    assert frames(group["labels/nuclei"]) == frames(group)
    for number, (z, step) in enumerate(STEPS):
        want = labels[None, ::z, ::step, ::step]
        np.testing.assert_array_equal(group[f"labels/nuclei/{number}"], want)
    info = check(scan, pixels(2, 4, 600, 90)[..., ::3, ::3], pixel_size=0.6)
    assert (info.axes, info.pixel_size) == ("CZYX", pytest.approx((0.9, 0.6, 0.6)))
    assert_same(fullres.imread(scan, series="labels/cells"), labels[None])


def test_a_smaller_result_keeps_the_unit_and_the_corner(tmp_path):
    scan = save_scan(tmp_path / "a.ome.zarr")
    zarr.consolidate_metadata(scan)
    fullres.imwrite(scan / "labels" / "mask", torch.ones(4, 300, 45, dtype=torch.bool))
    axes, ((scale, shift), *_) = frames(zarr.open_consolidated(scan)["labels/mask"])
    assert (axes, scale["scale"]) == (AXES, [1, 900, 400, 400])
    assert shift["translation"] == [0, 0, 5100, -200]


@pytest.mark.parametrize(
    ("tensor", "axes", "words"),
    [(torch.ones(4, 600, 90), None, "whole numbers"), (torch.ones(4, 9, 9).int(), "TYX", "only")],
)
def test_labels_that_do_not_fit_leave_no_trace(tmp_path, tensor, axes, words):
    scan = save_scan(tmp_path / "a.ome.zarr")
    with pytest.raises(UsageError, match=words):
        fullres.imwrite(scan / "labels" / "mask", tensor, axes=axes)
    assert not (scan / "labels").exists()


def test_a_read_only_scan_gets_no_labels(tmp_path):
    (scan := save_scan(tmp_path / "a.ome.zarr")).chmod(0o555)
    with pytest.raises(ImageFileError, match="is read-only"):
        fullres.imwrite(scan / "labels" / "mask", pixels(4, 600, 90))


def test_a_plate_needs_a_choice(tmp_path):
    zarr.open_group(plate := tmp_path / "a.zarr", zarr_format=2).create_group("A")
    for well in "10", "2":
        save_scan(plate / "A" / well)
    with pytest.raises(UsageError, match=r"holds 2 images.*0 \('A/2'\), 1 \('A/10'\)"):
        fullres.imread(plate)
    assert fullres.iminfo(plate, series="A/10").axes == "CZYX"
