"""Each format equals its own library's reader, in a budget and outside."""

import numpy as np
import pytest
from harness import tiled
from images import assert_same, check, pixels, save_tiff
from PIL import Image

import fullres
from fullres.errors import UsageError

TIFFS = {
    "raw": ((150, 203, 3), "u1", {"tile": None, "compression": None}),
    "raw big-endian": ((5, 150, 203), ">u2", {"tile": None, "compression": None}),
    "raw tiles": ((150, 203), "f4", {"compression": None}),
    "strips": ((150, 203, 3), "u1", {"tile": None, "rowsperstrip": 7}),
    "one strip": ((150, 203), ">f8", {"tile": None, "rowsperstrip": 150}),
    "ragged tiles": ((450, 403, 3), "u1", {"bigtiff": True}),
    "planar": ((3, 150, 203), ">u2", {"photometric": "rgb", "planarconfig": "separate"}),
    "predictor": ((150, 203), "i2", {"predictor": True}),
    "bilevel": ((150, 203), "?", {"tile": None}),
    "tiles with depth": ((20, 50, 70), "u1", {"tile": (16, 16, 16), "volumetric": True}),
    "ome": ((2, 5, 6, 70, 90), "u2", {"ome": True, "metadata": {"axes": "TCZYX"}}),
    "imagej": ((5, 2, 70, 90), "f4", {"imagej": True, "tile": None, "compression": None}),
    "with axes of one": ((1, 2, 1, 70, 90), "u1", {}),
    "pages without a description": ((6, 70, 90), "u1", {"metadata": None}),
    "codec lzw": ((150, 203), ">u2", {"compression": "lzw"}),
    "codec jpeg": ((150, 203, 3), "u1", {"compression": "jpeg"}),
    "codec jpeg strips": ((150, 203, 3), "u1", {"compression": "jpeg", "tile": None}),
    "codec jpeg2000": ((150, 203), "u2", {"compression": "jpeg2000"}),
}


@pytest.mark.parametrize("kind", TIFFS)
def test_a_tiff(tmp_path, kind):
    tifffile, (shape, dtype, options) = pytest.importorskip("tifffile"), TIFFS[kind]
    if "codec" in kind:
        pytest.importorskip("imagecodecs")
    values = pixels(*shape) > 99 if dtype == "?" else pixels(*shape, dtype=dtype)
    path = save_tiff(tmp_path / "Präparat n° 1.TIF", values, **options)
    check(path, tifffile.imread(path))


def test_a_tiff_that_pillow_saved_under_another_suffix(tmp_path):
    pytest.importorskip("tifffile")
    values = pixels(150, 203, 3)
    Image.fromarray(values).save(tmp_path / "image.png", "TIFF", compression="tiff_adobe_deflate")
    check(str(tmp_path / "image.png"), values)


def test_the_levels_of_a_pyramid(tmp_path):
    tifffile, values = pytest.importorskip("tifffile"), pixels(400, 300, 3)
    with tifffile.TiffWriter(path := tmp_path / "slide.ome.tif") as writer:
        writer.write(values, subifds=2, tile=(64, 64))
        for step in (2, 4):
            writer.write(values[::step, ::step], subfiletype=1, tile=(64, 64))
    check(path, values[::2, ::2], level=1)
    check(path, values[::4, ::4], level=-1)
    with pytest.raises(UsageError, match=r"slide.ome.tif has no level 3. It has levels 0 to 2"):
        fullres.imread(path, 3)


@pytest.mark.parametrize(
    "options",
    [{"zarr_format": 2, "order": "F"}, {"zarr_format": 3}, {"shards": (2, 128, 128)}],
    ids=str,
)
def test_zarr(tmp_path, options):
    zarr, values = pytest.importorskip("zarr"), pixels(2, 150, 203, dtype=">u2")
    array = zarr.create_array(tmp_path / "é a.ZARR", data=values, chunks=(1, 64, 64), **options)
    check(tmp_path / "é a.ZARR", values)
    check(array, values)


@pytest.mark.parametrize("version", [2, 3])
def test_the_levels_of_ome_zarr(tmp_path, version):
    zarr, values = pytest.importorskip("zarr"), pixels(150, 203)
    root = zarr.open_group(path := tmp_path / "a.ome.zarr", zarr_format=version)
    image = root.create_group("0")
    image.create_array("full", data=values)
    image.create_array("half", data=values[::2, ::2])
    root.create_group("OME")
    scales = {"multiscales": [{"datasets": [{"path": "full"}, {"path": "half"}]}]}
    for group, attributes in (image, scales), (root, {"bioformats2raw.layout": 3}):
        group.attrs.update(attributes if version == 2 else {"ome": attributes})
    check(path, values[::2, ::2], level=1)
    check(path / "0" / "full", values)


@pytest.mark.parametrize("options", [{}, {"chunks": (2, 32, 32), "compression": "gzip"}], ids=str)
def test_hdf5(tmp_path, options):
    h5py, values = pytest.importorskip("h5py"), pixels(5, 150, 203, dtype=">f4")
    with h5py.File(path := tmp_path / "cells.H5", "w") as file:
        file["spacing"] = [1, 2, 3]
        check(file.create_dataset("volumes/raw", data=values, **options), values)
    check(path, values)
    with h5py.File(path, "a") as file:
        file["labels"] = values[0] > 1
    check(path / "labels", values[0] > 1)
    assert_same(fullres.imread(path, series="volumes/raw"), values)
    with pytest.raises(UsageError, match=r"holds 2 images. Choose one .*/labels.*/volumes/raw"):
        fullres.imread(path)


@pytest.mark.parametrize("name", ["brain.nii", "brain.nii.gz", "BRAIN.NII.GZ"])
@pytest.mark.parametrize("scaled", [False, True])
def test_nifti(tmp_path, name, scaled):
    nibabel = pytest.importorskip("nibabel")
    header = nibabel.Nifti1Header(endianness=">")
    header.set_data_dtype("i2")
    values = pixels(40, 50, 30, dtype="f4" if scaled else "i2")
    nibabel.save(nibabel.Nifti1Image(values, np.eye(4), header), tmp_path / name)
    check(tmp_path / name, np.asarray(nibabel.load(tmp_path / name).dataobj))


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["u1", ">u2", "f2", "c8"])
def test_npy_and_its_maps(tmp_path, order, dtype):
    values = np.array(pixels(3, 150, 203, dtype=dtype), order=order)
    np.save(path := tmp_path / "a.npy", values)
    check(path, values)
    for part in np.s_[1:, 5::2, 7:], np.s_[:, ::-1]:
        check(np.load(path, "r")[part], values[part])


@pytest.mark.parametrize("shape", [(), (0, 4), (7,)])
def test_arrays_that_are_no_images(tmp_path, shape):
    np.save(tmp_path / "a.npy", values := np.full(shape, 3.5))
    with tiled():
        assert_same(fullres.imread(tmp_path / "a.npy"), values)


@pytest.mark.parametrize("name", ["a.PNG", "a.jpg", "a.bmp"])
@pytest.mark.parametrize("mode", ["RGB", "L", "1"])
def test_pictures(tmp_path, name, mode):
    Image.fromarray(pixels(60, 70, 3)).convert(mode).save(tmp_path / name)
    with Image.open(tmp_path / name) as picture:
        check(tmp_path / name, np.asarray(picture))


def test_any_array_that_can_be_sliced():
    dask, values = pytest.importorskip("dask.array"), pixels(150, 203)
    check(dask.from_array(values, (40, 50)) + 1, values + 1)
    check(values[::-1], values[::-1])


def test_a_relative_path_survives_a_change_of_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", values := pixels(150, 203))
    with tiled():
        image = fullres.imread("a.npy")
        monkeypatch.chdir(tmp_path.parent)
        assert_same(image, values)


@pytest.mark.parametrize(("source", "level"), [(None, 0), ([1], 0), ("a.tif", "1"), (np.eye(2), 1)])
def test_arguments_that_cannot_be_used(source, level):
    with pytest.raises(UsageError):
        fullres.imread(source, level)


@pytest.mark.parametrize(
    ("name", "shape"),
    [("a.png", (60, 70, 3)), ("a.png", (60, 70, 2)), ("a.png", (60, 70, 4)), ("a.png", (60, 70)),
     ("a.jp2", (60, 70, 3)), ("a.ppm", (60, 70, 3))],
)  # fmt: skip
def test_a_picture_keeps_its_16_bits(tmp_path, name, shape):
    codecs, values = pytest.importorskip("imagecodecs"), pixels(*shape, dtype="u2") + 3
    encode = {
        "a.png": codecs.png_encode,
        "a.jp2": lambda values: codecs.jpeg2k_encode(values, reversible=True),
        "a.ppm": lambda values: b"P6 70 60 32767\n" + values.astype(">u2").tobytes(),
    }
    (tmp_path / name).write_bytes(encode[name](values))
    check(tmp_path / name, values)


def test_a_picture_beyond_pillows_limit(tmp_path, monkeypatch):
    Image.fromarray(values := pixels(60, 70)).save(tmp_path / "a.png")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    check(tmp_path / "a.png", values)
    assert Image.MAX_IMAGE_PIXELS == 100


def test_the_frames_of_a_picture_need_a_choice(tmp_path):
    first, *others = map(Image.fromarray, values := pixels(3, 60, 70))
    first.save(tmp_path / "a.png", save_all=True, append_images=others)
    with pytest.raises(UsageError, match="holds 3 images"):
        fullres.imread(tmp_path / "a.png")
    check(tmp_path / "a.png", values[2], series=2)
