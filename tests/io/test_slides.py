"""Slides equal what OpenSlide reads, and TIFFs with several images or levels lose none."""

import numpy as np
import pytest
from images import TRESTLE, assert_same, check, pixels, save_tiff

import fullres
from fullres.errors import UsageError

tifffile, openslide = pytest.importorskip("tifffile"), pytest.importorskip("openslide")
TILED = {"tile": (64, 64), "metadata": None}
APERIO = {"description": "Aperio Image Library\n700x600|AppMag = 40|MPP = 0.25", **TILED}


def by_openslide(path, level=0):
    with openslide.OpenSlide(path) as slide:
        rgba = np.asarray(slide.read_region((0, 0), level, slide.level_dimensions[level]))
    return np.where(rgba[..., 3:] == 0, 255, rgba[..., :3])


def save_pyramid(path, levels, **options):
    with tifffile.TiffWriter(path) as writer:
        for number, values in enumerate(levels):
            writer.write(values, subfiletype=int(number > 0), **TILED | options)
            options.pop("subifds", None)
    return path


def test_an_aperio_slide_with_its_thumbnail_and_levels(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "a.SVS") as writer:
        writer.write(pixels(600, 700, 3), compression="jpeg", **APERIO)
        writer.write(thumbnail := pixels(30, 35, 3), metadata=None)
        writer.write(pixels(150, 175, 3), compression="jpeg", **APERIO)
    info = check(path, by_openslide(path))
    assert (info.axes, info.pixel_size, info.unit) == ("YXS", (0.25, 0.25), "µm")
    assert info.levels == ((600, 700, 3), (150, 175, 3))
    assert check(path, by_openslide(path, 1), pixel_size=0.92).pixel_size == (1, 1)
    check(path, thumbnail, series="Thumbnail")
    with pytest.raises(UsageError, match=r"no level with pixels of about 0.5. .* 0.25, 1 µm"):
        fullres.imread(path, pixel_size=0.5)


def test_what_was_not_scanned_is_white(tmp_path):
    path = save_tiff(tmp_path / "a.svs", pixels(128, 128, 3), compression="jpeg", **APERIO)
    with tifffile.TiffFile(path, mode="r+b") as file:
        counts = file.pages[0].tags["TileByteCounts"]
        counts.overwrite([counts.value[0], 0, *counts.value[2:]])
    with pytest.warns(UserWarning, match="read as 255"):
        assert (fullres.imread(path)[:64, 64:] == 255).all()


@pytest.mark.parametrize("compression", [33003, 33005], ids=["YCbCr", "RGB"])
def test_aperios_jpeg_2000(tmp_path, compression):
    encode = pytest.importorskip("imagecodecs").jpeg2k_encode
    tile = encode(pixels(64, 64, 3), codecformat="j2k", mct=False, reversible=True)
    path = save_tiff(
        tmp_path / "a.svs", iter([tile]), shape=(64, 64, 3), dtype="u1", photometric="rgb",
        compression=compression, **APERIO,
    )  # fmt: skip
    assert_same(fullres.imread(path), by_openslide(path))


@pytest.mark.parametrize("options", [{}, TRESTLE], ids=["tifffile", "OpenSlide"])
def test_a_level_whose_step_is_no_whole_number_is_not_resampled(tmp_path, options):
    levels = [np.zeros((2403, 2203, 3), "u1"), pixels(600, 550, 3)]
    check(save_pyramid(tmp_path / "a.tif", levels, **options), levels[1], 1)


def test_tiles_that_overlap_are_put_together_by_openslide(tmp_path):
    options = TRESTLE | {"description": "OverlapsXY=8 8"}
    path = save_pyramid(tmp_path / "a.tif", [pixels(640, 704, 3)], **options)
    assert check(path, by_openslide(path)).shape == (568, 624, 3)


@pytest.mark.parametrize("steps", [(1, 8, 16), (1, 2, 8, 16), (1, 5)], ids=str)
@pytest.mark.parametrize(
    "options",
    [{}, {"metadata": {}}, {"subifds": True}, {"subifds": True, "metadata": {"axes": "YXS"}}],
    ids=["pages", "shaped", "subifds", "ome"],
)
def test_a_pyramid_with_uneven_steps(tmp_path, steps, options):
    levels = [pixels(403, 330, 3)[::step, ::step] for step in steps]
    options = options | ({"subifds": len(steps) - 1} if "subifds" in options else {})
    name = "a.ome.tif" if options.get("metadata") else "a.tif"
    path = save_pyramid(tmp_path / name, levels, **options)
    assert fullres.iminfo(path).levels == tuple(level.shape for level in levels)
    assert_same(fullres.imread(path, -1), levels[-1])


def test_several_images_need_a_choice(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "wells.ome.tif") as writer:
        for well in range(3):
            about = {"Name": f"B{well}", "PhysicalSizeX": well + 1, "PhysicalSizeY": 1}
            writer.write(pixels(90, 80) + well, metadata=about, subifds=1, tile=(16, 16))
            writer.write(pixels(18, 16) + well, subfiletype=1, tile=(16, 16))
    with pytest.raises(UsageError, match=r"holds 3 images.*series=0.* 2 \('B2'\)"):
        fullres.imread(path)
    with pytest.raises(UsageError, match="has no series 3"):
        fullres.imread(path, series=3)
    assert fullres.iminfo(path).series == ("B0", "B1", "B2")
    assert check(path, pixels(90, 80) + 1, series=1).pixel_size == (1, 2)
    assert check(path, pixels(18, 16) + 2, 1, series="B2").pixel_size == (5, 15)


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({"imagej": True, "resolution": (4, 2),
          "metadata": {"axes": "ZYX", "unit": "\\u00B5m", "spacing": 3}}, (3, 0.5, 0.25)),
        ({"ome": True, "metadata": {"axes": "ZYX", "PhysicalSizeX": 250, "PhysicalSizeY": 0.5,
                                    "PhysicalSizeXUnit": "nm"}}, (0.5, 0.25)),
        ({"resolution": (4e4, 2e4), "resolutionunit": "centimeter",
          "metadata": {"axes": "ZYX"}}, (0.5, 0.25)),
        ({"resolution": (72, 72), "resolutionunit": "inch"}, None),
        ({}, None),
    ],
)  # fmt: skip
def test_the_pixel_size_of_a_tiff(tmp_path, options, sizes):
    tifffile.imwrite(tmp_path / "a.tif", pixels(5, 20, 30), **options)
    assert fullres.iminfo(tmp_path / "a.tif").pixel_size == sizes
