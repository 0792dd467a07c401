"""A bad file gives one error that names it, and never zeros."""

import gzip
import os
import sys
import time

import numpy as np
import pytest
import torch
from harness import tiled
from images import TRESTLE, assert_same, pixels, save_tiff
from PIL import Image

import fullres
from fullres.errors import ImageFileError

VALUES = pixels(300, 400, 3)


def save(path):
    kind = path.name.partition(".")[2]
    if kind == "h5":
        with pytest.importorskip("h5py").File(path, "w") as file:
            file.create_dataset("raw", data=VALUES, compression="gzip")
    elif kind.startswith("nii"):
        pytest.importorskip("nibabel").Nifti1Image(VALUES, np.eye(4)).to_filename(path)
    elif kind == "npy":
        np.save(path, VALUES)
    elif kind == "png":
        Image.fromarray(VALUES).save(path)
    elif kind == "zarr":
        pytest.importorskip("zarr").create_array(path, data=VALUES, chunks=(100, 400, 3))
    elif kind == "pages.tif":
        save_tiff(path, VALUES.transpose(2, 0, 1), photometric="minisblack", metadata=None)
    else:
        if kind in ("trestle.tif", "jpeg.tif"):
            pytest.importorskip("openslide" if kind == "trestle.tif" else "imagecodecs")
        options = {
            "trestle.tif": TRESTLE,
            "jpeg.tif": {"compression": "jpeg"},
            "raw.tif": {"compression": None, "tile": None},
        }
        save_tiff(path, VALUES, **options.get(kind, {}))
    return path / "c" / "1" / "0" / "0" if kind == "zarr" else path


def assert_refused(path, words=""):
    with tiled("64KiB"), pytest.raises(ImageFileError, match=f"{path.name}.*{words}"):
        fullres.imread(path).sum().item()


COMPRESSED = ["tif", "pages.tif", "jpeg.tif", "trestle.tif", "h5", "nii.gz", "png", "zarr"]
KINDS = [*COMPRESSED, "raw.tif", "npy", "nii"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("share", [0, 0.66, 0.99])
def test_a_cut_file(tmp_path, kind, share):
    file = save(path := tmp_path / f"slide.{kind}")
    os.truncate(file, int(file.stat().st_size * share))
    assert_refused(path)


@pytest.mark.parametrize("kind", ["tif", "pages.tif", "jpeg.tif", "h5", "nii.gz", "png"])
def test_a_damaged_file(tmp_path, kind):
    data = bytearray(save(path := tmp_path / f"slide.{kind}").read_bytes())
    middle = len(data) // 2
    data[middle : middle + 9000] = bytes(9000)
    path.write_bytes(data)
    assert_refused(path)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "png"])
@pytest.mark.parametrize("change", ["written", "removed"])
def test_a_file_that_changes(tmp_path, kind, change):
    file = save(path := tmp_path / f"slide.{kind}")
    with tiled("64KiB"):
        image = fullres.imread(path)
        time.sleep(0.02)  # A file's clock is coarse.
        file.unlink() if change == "removed" else file.write_bytes(file.read_bytes())
        with pytest.raises(ImageFileError, match=f"{path.name}.* was changed or removed"):
            image.sum().item()


def test_a_missing_file(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"slide.svs: there is no such file") as caught:
        fullres.imread(tmp_path / "slide.svs")
    assert isinstance(caught.value, fullres.FullresError)
    assert_refused(tmp_path, "it is a folder")


@pytest.mark.parametrize(
    ("kind", "module", "extra"),
    [("tif", "tifffile", "tiff"), ("trestle.tif", "openslide", "openslide"), ("h5", "h5py", "hdf5"),
     ("nii", "nibabel", "nifti"), ("zarr", "zarr", "zarr")],
)  # fmt: skip
def test_a_missing_reader(tmp_path, monkeypatch, kind, module, extra):
    save(path := tmp_path / f"slide.{kind}")
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf'{path.name} needs .* pip install "fullres\[{extra}]"'):
        fullres.imread(path)


@pytest.mark.parametrize("options", [{}, {"tile": None, "rowsperstrip": 300}], ids=str)
def test_a_tiff_that_claims_an_absurd_size(tmp_path, options):
    path = save_tiff(tmp_path / "slide.tif", VALUES, metadata=None, **options)
    with pytest.importorskip("tifffile").TiffFile(path, mode="r+b") as file:
        for name in {"ImageWidth", "ImageLength", "RowsPerStrip"} & {
            t.name for t in file.pages[0].tags
        }:
            file.pages[0].tags[name].overwrite(2_000_000)
    with pytest.raises(ImageFileError, match=r"slide.tif: its header claims"):
        fullres.imread(path)


def test_other_headers_that_claim_an_absurd_size(tmp_path):
    header = pytest.importorskip("nibabel").Nifti1Header()
    header.set_data_shape((30_000,) * 3)
    (tmp_path / "a.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(999)))
    pytest.importorskip("zarr").create_array(
        tmp_path / "a.zarr", shape=(10**9,) * 2, dtype="u1", chunks=(9, 9)
    )
    for name in ("a.nii.gz", "a.zarr"):
        with pytest.raises(ImageFileError, match=f"{name}: its header claims"):
            fullres.imread(tmp_path / name)


def test_tiles_that_a_format_may_leave_out_come_with_a_warning(tmp_path):
    save(tmp_path / "a.zarr").unlink()
    tiles = iter([np.ones((64, 64), np.uint8), None])
    save_tiff(tmp_path / "a.tif", tiles, shape=(64, 128), dtype="u1")
    for name in ("a.zarr", "a.tif"):
        with pytest.warns(UserWarning, match=f"{name} does not store some of its tiles"):
            assert fullres.imread(tmp_path / name).min() == 0


def test_a_mask_that_was_corrected_with_zarr_still_opens(tmp_path):
    """Zarr removes a chunk that has become blank."""
    fullres.imwrite(path := tmp_path / "a.zarr", torch.ones(600, 600))
    pytest.importorskip("zarr").open(path, mode="r+")["0"][:512, :512] = 0
    with pytest.warns(UserWarning, match="does not store some of its tiles"):
        assert fullres.imread(path).sum() == 600**2 - 512**2


def test_an_unknown_format_is_not_called_damaged(tmp_path):
    (tmp_path / "cells.nd2").write_bytes(b"\xda\xce\xbe\x0a" + bytes(2000))
    with pytest.raises(ImageFileError, match="does not know its format") as caught:
        fullres.imread(tmp_path / "cells.nd2")
    assert "damaged" not in str(caught.value).replace(str(tmp_path), "")


def test_the_budget_goes_on_after_a_bad_file(tmp_path):
    good, bad = save(tmp_path / "good.tif"), save(tmp_path / "bad.tif")
    with tiled("64KiB"):
        image = fullres.imread(bad)
        bad.unlink()
        with pytest.raises(ImageFileError):
            fullres.imwrite(tmp_path / "a.npy", image + 1)
        assert_same(fullres.imread(good) + 1, VALUES + 1)
    assert os.listdir(tmp_path) == ["good.tif"]
