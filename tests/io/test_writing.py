"""What `imwrite` wrote reads back equal, and what it could not finish leaves no trace."""

import os
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from harness import tiled
from images import pixels

import fullres
from fullres.errors import ImageFileError, UsageError
from fullres.io.writers import feeding

NAMES = ["a.ome.tif", "a.ome.zarr", "a.npy"]


def read_back(path, level=0):
    if path.suffix == ".npy":
        return np.load(path)
    if path.suffix == ".zarr":
        return pytest.importorskip("zarr").open(path, mode="r")[str(level)][...]
    return pytest.importorskip("tifffile").imread(path, level=level)


@pytest.fixture(params=NAMES)
def path(request, tmp_path):
    pytest.importorskip({"tif": "tifffile", "arr": "zarr", "npy": "numpy"}[request.param[-3:]])
    return tmp_path / f"résultat {request.param}"


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((700, 1100), "u1"), ((2, 530, 40), "f4"), ((1, 3, 20, 600), "u2"), ((2, 3, 2, 9, 8), "f8")],
)
def test_it_reads_back_equal(path, shape, dtype, device):
    values = pixels(*shape, dtype=dtype)
    want = values.squeeze() if path.suffix == ".tif" else values
    axes = "TCZYX" if len(shape) == 5 and path.suffix != ".npy" else None
    fullres.imwrite(path, torch.from_numpy(values).to(device), axes=axes)
    np.testing.assert_array_equal(read_back(path), want, strict=True)
    with tiled("64KiB", device=device):
        fullres.imwrite(
            path, (torch.from_numpy(values).to(device).double() + 1).flip(-1), axes=axes
        )
    np.testing.assert_array_equal(read_back(path), want[..., ::-1].astype(float) + 1)
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float16, torch.bfloat16], ids=str)
def test_types_that_a_format_lacks_keep_their_values(path, dtype):
    tensor = torch.randint(-9, 9, (40, 50)).to(dtype)
    fullres.imwrite(path, tensor)
    np.testing.assert_array_equal(read_back(path), tensor.double().numpy())


def test_ome_tiff_refuses_integers_that_it_cannot_hold(tmp_path):
    pytest.importorskip("tifffile")
    with pytest.raises(ImageFileError, match="beyond 32 bits"):
        fullres.imwrite(tmp_path / "a.tif", torch.full((9, 9), 2**40))


@pytest.mark.parametrize("name", ["a.ome.tif", "a.zarr"])
def test_levels_average_colours_and_never_labels(tmp_path, name):
    pytest.importorskip("zarr" if "zarr" in name else "tifffile")
    values, path = pixels(1100, 1030, 3), tmp_path / name
    fullres.imwrite(path, torch.from_numpy(values))
    np.testing.assert_array_equal(fullres.imread(path), values)
    means = values.reshape(550, 2, 515, 2, 3).mean((1, 3))
    np.testing.assert_array_equal(fullres.imread(path, 1), means.round())
    assert fullres.imread(path, -1).shape == (275, 258, 3)
    fullres.imwrite(path, torch.from_numpy(values[..., 0]))
    np.testing.assert_array_equal(read_back(path, 2), values[::4, ::4, 0])
    fullres.imwrite(path, torch.from_numpy(values[..., 0]), labels=False)
    np.testing.assert_array_equal(read_back(path, 1), means[..., 0].round())
    fullres.imwrite(path, torch.from_numpy(values[..., 0]).float(), labels=True)
    np.testing.assert_array_equal(read_back(path, 1), values[::2, ::2, 0])


def test_ome_tiff_has_its_axes_pixel_size_and_pyramid(tmp_path):
    tifffile, values = pytest.importorskip("tifffile"), pixels(2, 5, 600, 40)
    path = tmp_path / "a & 'b' µ{0}.OME.TIFF"
    fullres.imwrite(path, torch.from_numpy(values), pixel_size=(2, 0.5, 0.25))
    with tifffile.TiffFile(path) as file:
        image = ElementTree.fromstring(file.ome_metadata).find(".//{*}Pixels")
        assert [image.get(f"PhysicalSize{axis}") for axis in "ZYX"] == ["2.0", "0.5", "0.25"]
        assert (file.series[0].axes, file.series[0].name) == ("CZYX", path.name)
        assert all(
            page.is_tiled and len(page.subifds) == 1
            for page in tifffile.TiffFile(path, is_ome=False).pages
        )
    np.testing.assert_array_equal(read_back(path, 1), values[..., ::2, ::2])


@pytest.mark.parametrize("name", ["a.ome.zarr", "a.zarr"])
def test_ome_zarr_puts_colours_first_and_has_its_pixel_size(tmp_path, name):
    zarr, values = pytest.importorskip("zarr"), pixels(600, 40, 3)
    fullres.imwrite(path := tmp_path / name, torch.from_numpy(values), pixel_size=0.25)
    (image,) = zarr.open(path, mode="r").attrs["multiscales"]
    assert image["axes"][:2] == [
        {"name": "c", "type": "channel"},
        {"name": "y", "type": "space", "unit": "micrometer"},
    ]
    assert image["datasets"][1]["coordinateTransformations"][0]["scale"] == [1, 0.5, 0.5]
    np.testing.assert_array_equal(read_back(path), values.transpose(2, 0, 1))


@pytest.mark.parametrize("shape", [(600, 530), (600, 530, 3), (40, 50, 4), (40, 530, 6)], ids=str)
@pytest.mark.parametrize("dtype", ["u1", "i2", "f4"])
def test_libtiff_reads_the_tiff(tmp_path, shape, dtype):
    codecs, values = pytest.importorskip("imagecodecs"), pixels(*shape, dtype=dtype)
    fullres.imwrite(tmp_path / "a.tif", values, axes="YXS"[: len(shape)], pixel_size=0.25)
    np.testing.assert_array_equal(codecs.tiff_decode((tmp_path / "a.tif").read_bytes()), values)


def test_small_planes_share_chunks_and_have_small_tiles(tmp_path):
    tifffile, zarr = pytest.importorskip("tifffile"), pytest.importorskip("zarr")
    values = pixels(5, 30, 40, 50)
    for name in "a.ome.tif", "a.ome.zarr":
        fullres.imwrite(tmp_path / name, values, axes="TZYX")
        np.testing.assert_array_equal(read_back(tmp_path / name), values)
    assert zarr.open(tmp_path / "a.ome.zarr")["0"].chunks == (2, 30, 40, 50)
    with tifffile.TiffFile(tmp_path / "a.ome.tif") as file:
        assert file.pages.first.tile == (48, 64)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, ZeroDivisionError])
def test_a_failure_leaves_the_older_file_whole(path, monkeypatch, failure):
    fullres.imwrite(path, torch.ones(9, 9))
    chunks_of = feeding.chunks_of

    def failing(*arguments):
        yield next(chunks_of(*arguments))
        raise failure

    monkeypatch.setattr(feeding, "chunks_of", failing)
    with pytest.raises(failure):
        fullres.imwrite(path, torch.zeros(600, 1200))
    assert os.listdir(path.parent) == [path.name]
    np.testing.assert_array_equal(read_back(path), np.ones((9, 9)))


def test_a_disk_that_fills_up_is_one_clear_error(path):
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, before[1]))
    try:
        with pytest.raises(ImageFileError, match=f"Cannot write .*{path.name}: File too large"):
            fullres.imwrite(path, torch.rand(600, 1200))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert not os.listdir(path.parent)


def test_what_a_killed_process_left_is_removed(tmp_path):
    (tmp_path / ".a.npy.partial-99999999-x" / "new").mkdir(parents=True)
    fullres.imwrite(tmp_path / "a.npy", torch.ones(3))
    assert os.listdir(tmp_path) == ["a.npy"]


def test_a_file_can_be_replaced_by_what_is_made_from_it(path):
    fullres.imwrite(path, torch.ones(600, 600))
    with tiled("64KiB"):
        fullres.imwrite(path, fullres.imread(path) * 2)
    assert (read_back(path) == 2).all()


def test_a_small_disk_is_named_before_the_work(path, monkeypatch):
    usage = shutil.disk_usage(path.parent)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1 << 20))
    with pytest.raises(ImageFileError, match=r"takes .* GiB.*, and its disk has 1.* MiB free"):
        fullres.imwrite(path, torch.ones(1, 1).expand(50_000, 50_000))
    if path.suffix != ".npy":
        with pytest.warns(UserWarning, match="may not hold"):
            fullres.imwrite(path, torch.ones(1200, 1200, dtype=torch.uint8))


def test_progress_shows_the_time_left(tmp_path, monkeypatch, capsys):
    fullres.imwrite(tmp_path / "a.npy", torch.ones(9, 9))
    assert not capsys.readouterr().err
    monkeypatch.setattr(feeding, "_PATIENCE", 0)
    fullres.imwrite(tmp_path / "a.npy", torch.ones(9, 9))
    assert "writing a.npy: 100%" in (said := capsys.readouterr().err)
    assert "00:00 left" in said


@pytest.mark.parametrize(
    ("name", "shape", "options", "words"),
    [
        ("a.png", (9, 9), {}, "must end in"),
        ("a.tif", (9,), {}, "is no image"),
        ("a.tif", (0, 9), {}, "is no image"),
        ("a.tif", (9, 9), {"axes": "XZ"}, "is no image"),
        ("a.tif", (2, 9, 9, 3), {"axes": "CYXS"}, "is no image"),
        ("a.tif", (9, 9), {"pixel_size": "0,25 µm"}, "positive numbers"),
        ("a.tif", (9, 9), {"pixel_size": (1, 1, 1)}, "have no Z"),
        ("a.npy", (9, 9), {"pixel_size": 1}, "no place for"),
        ("nowhere/a.npy", (9, 9), {}, "no folder"),
    ],
)
def test_arguments_that_cannot_be_used(tmp_path, name, shape, options, words):
    pytest.importorskip("tifffile")
    with pytest.raises((UsageError, ImageFileError), match=words):
        fullres.imwrite(tmp_path / name, torch.ones(shape), **options)
    assert not os.listdir(tmp_path)
