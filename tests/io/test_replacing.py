"""`imwrite` replaces one image, and never anything more."""

import os
import stat
import sys

import numpy as np
import pytest
import torch
from images import assert_same, pixels

import fullres
from fullres.io.writers import feeding

tifffile, zarr = pytest.importorskip("tifffile"), pytest.importorskip("zarr")
VALUES, RESULT = pixels(40, 50), torch.ones(9, 9)
NAMES = ["a.ome.tif", "a.ome.zarr", "a.npy"]


def contents(folder):
    return {file: file.is_file() and file.read_bytes() for file in folder.rglob("*")}


def arrays(path):
    group = zarr.open_group(path, mode="w")
    group["raw"], group["drawn"] = VALUES, VALUES > 9


def own_with(addition):
    def make(path):
        fullres.imwrite(path, VALUES)
        (path / addition).parent.mkdir(exist_ok=True)
        (path / addition).write_text("by hand")

    return make


def attribute(path):
    zarr.create_array(path, data=VALUES, attributes={"patient": 7})


def positions(path):
    with tifffile.TiffWriter(path) as file:
        for _ in range(3):
            file.write(VALUES)


def two_sizes(path):
    for values in VALUES, VALUES[:20, :25]:
        tifffile.imwrite(path, values, metadata=None, append=True)


def drawn_in_fiji(path):
    tifffile.imwrite(path, VALUES, imagej=True, metadata={"Overlays": [b"Iout" + bytes(60)]})


def drawn_in_ome(path):
    tifffile.imwrite(path, VALUES)
    region = '<ROI ID="ROI:0"><Union><Point ID="Shape:0" X="1" Y="1"/></Union></ROI></OME>'
    tifffile.tiffcomment(path, tifffile.tiffcomment(path).replace("</OME>", region))


def scan(path):
    tifffile.imwrite(path, VALUES, tile=(16, 16), description="Aperio Image", metadata=None)


def two_arrays(path):
    with open(path, "wb") as file:
        np.save(file, VALUES)
        np.save(file, VALUES)


@pytest.mark.parametrize(
    ("name", "make", "words"),
    [
        ("a.zarr", arrays, "drawn, raw"),
        ("a.zarr", own_with("labels/.zgroup"), "labels"),
        ("a.zarr", own_with("0/0/notes.txt"), "0/0/notes.txt"),
        ("a.zarr", attribute, "the attribute patient"),
        ("a.zarr", lambda path: (path / "notes").mkdir(parents=True), "notes"),
        ("a.zarr", lambda path: path.write_text("notes"), "a single file"),
        ("a.ome.tif", positions, "3 images"),
        ("a.tif", positions, "3 images"),
        ("a.tif", two_sizes, "2 images"),
        ("a.tif", drawn_in_fiji, "the metadata Overlays"),
        ("a.ome.tif", drawn_in_ome, "the metadata ROI"),
        ("a.tif", scan, "a scan in the format SVS"),
        ("a.tif", lambda path: path.write_text("notes"), "something that cannot be read"),
        ("a.tif", lambda path: zarr.create_array(path, data=VALUES), "a folder"),
        ("a.npy", two_arrays, "more data"),
        ("a.npy", lambda path: np.save(path, {"a": 1}), "something that cannot be read"),
    ],
)
def test_more_than_an_image_is_named_and_kept(tmp_path, name, make, words):
    make(tmp_path / name)
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match=f"{name}: it holds {words}"):
        fullres.imwrite(tmp_path / name, RESULT)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("a.tif", lambda path: tifffile.imwrite(path, pixels(5, 40, 50))),
        ("a.tif", lambda path: path.touch()),
        ("a.ome.tif", lambda path: fullres.imwrite(path, pixels(2, 600, 50))),
        ("a.zarr", lambda path: zarr.create_array(path, data=VALUES, chunks=(9, 9))),
        ("a.zarr", lambda path: path.mkdir()),
        ("a.zarr", own_with(".DS_Store")),
    ],
)
def test_one_image_is_replaced(tmp_path, name, make):
    make(tmp_path / name)
    fullres.imwrite(tmp_path / name, RESULT)
    assert_same(fullres.imread(tmp_path / name), RESULT)
    assert os.listdir(tmp_path) == [name]


@pytest.mark.parametrize("name", [*NAMES, "a.zarr/0/0/0"])
def test_a_read_only_image_is_kept(tmp_path, name):
    fullres.imwrite(path := tmp_path / name.partition("/")[0], VALUES)
    (tmp_path / name).chmod(0o555)
    with pytest.raises(PermissionError, match="is read-only"):
        fullres.imwrite(path, RESULT)
    assert_same(fullres.imread(path), VALUES)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such modes")
@pytest.mark.parametrize("name", NAMES)
def test_permissions_are_kept(tmp_path, name):
    def wanted(file):
        return 0o770 if file.is_dir() else 0o660

    fullres.imwrite(tmp_path / name, VALUES)
    for file in tmp_path.rglob("*"):
        file.chmod(wanted(file))
    fullres.imwrite(tmp_path / name, torch.ones(600, 600))
    assert all(stat.S_IMODE(file.stat().st_mode) == wanted(file) for file in tmp_path.rglob("*"))


def test_what_appears_during_the_work_is_kept_and_so_is_the_result(tmp_path, monkeypatch):
    chunks_of = feeding.chunks_of

    def meanwhile(*arguments):
        arrays(tmp_path / "a.zarr")
        return chunks_of(*arguments)

    monkeypatch.setattr(feeding, "chunks_of", meanwhile)
    with pytest.raises(FileExistsError, match=r"drawn, raw.* The result is in"):
        fullres.imwrite(tmp_path / "a.zarr", RESULT)
    assert_same(fullres.imread(tmp_path / "a.zarr" / "raw"), VALUES)
    assert_same(fullres.imread(*tmp_path.glob("new-*-a.zarr")), RESULT)


def test_an_image_that_a_killed_process_moved_aside_comes_back(tmp_path):
    fullres.imwrite(tmp_path / "a.tif", VALUES)
    (left := tmp_path / ".a.tif.partial-99999999-x").mkdir()
    (tmp_path / "a.tif").rename(left / "old")
    with pytest.raises(OSError, match="beyond 32 bits"):
        fullres.imwrite(tmp_path / "a.tif", torch.full((9, 9), 2**40))
    assert_same(fullres.imread(tmp_path / "a.tif"), VALUES)
