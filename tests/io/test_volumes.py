"""Volumes equal what their fields' libraries read, and a result lies on its source in ITK."""

import pickle
import shutil

import numpy as np
import pytest
import torch
from harness import tiled
from images import assert_same, check, pixels
from PIL import Image

import fullres
from fullres.errors import ImageFileError, UsageError
from fullres.io.readers.choice import Choice
from fullres.io.readers.formats import open_source
from fullres.ir.box import whole

itk, nibabel = pytest.importorskip("SimpleITK"), pytest.importorskip("nibabel")
pydicom = pytest.importorskip("pydicom")
VALUES = pixels(12, 40, 50, dtype="i2")
TURNED = np.array([[0.8, 0, 0.6], [0, 1, 0], [-0.6, 0, 0.8]])
SPACING, ORIGIN = (0.5, 0.75, 2.0), np.array([10.0, -20.0, 30.0])


def in_itk(values=VALUES):
    image = itk.GetImageFromArray(values)
    image.SetSpacing(SPACING)
    image.SetOrigin(ORIGIN)
    image.SetDirection(TURNED.ravel())
    return image


def save_dicom(path, values, depth=0, **attributes):
    data = pydicom.Dataset()
    data.SOPClassUID, data.SeriesInstanceUID = pydicom.uid.CTImageStorage, "1.2.3"
    data.ImagePositionPatient = list((ORIGIN + TURNED[:, 2] * SPACING[2] * depth).round(4))
    data.ImageOrientationPatient, data.PixelSpacing = list(TURNED.T[:2].ravel()), [0.75, 0.5]
    data.set_pixel_data(values, "MONOCHROME2", 16)
    data.update(attributes)
    path.parent.mkdir(exist_ok=True)
    data.save_as(path, enforce_file_format=True)
    return path


def save_series(folder, depths=range(12), **attributes):
    for depth in depths:  # Neither the names nor the numbers follow the positions.
        name = f"IM{attributes.get('SeriesNumber', '')}{attributes.get('EchoNumbers', '')}"
        options = attributes | {"InstanceNumber": -depth}
        save_dicom(folder / f"{name}_{depth * 5 % 12}", VALUES[depth], depth, **options)
    return folder


def save(path):
    if path.name == "dicom":
        return save_series(path)
    itk.WriteImage(in_itk(), path, useCompression="packed" in path.name)
    return path


KINDS = [
    "a.nii.gz",
    "a.hdr",
    "a.nrrd",
    "packed.nrrd",
    "a.nhdr",
    "a.mha",
    "packed.mha",
    "packed.mhd",
]


@pytest.mark.parametrize("name", [*KINDS, "dicom"])
def test_a_volume_and_a_result_on_it(tmp_path, name):
    path, is_zyx = save(tmp_path / name), name.endswith(("mha", "mhd", "dicom"))
    info = check(path, VALUES if is_zyx else VALUES.T)
    assert (info.axes, info.unit) == ("ZYX" if is_zyx else "XYZ", "mm")
    step = -1 if is_zyx else 1
    np.testing.assert_allclose(info.pixel_size, SPACING[::step], 1e-4)
    point = np.array(in_itk().TransformIndexToPhysicalPoint((3, 5, 7))) * [-1, -1, 1]
    np.testing.assert_allclose(info.affine @ [*(3, 5, 7)[::step], 1], [*point, 1], 1e-4)
    source = pickle.loads(pickle.dumps(open_source(path, Choice())))
    np.testing.assert_array_equal(source.read(whole(source.shape)), VALUES)
    with tiled("8KiB"):
        fullres.imwrite(tmp_path / "mask.nii.gz", fullres.imread(path)[None] > 9999, like=path)
    mask = itk.ReadImage(tmp_path / "mask.nii.gz")
    np.testing.assert_array_equal(itk.GetArrayFromImage(mask), VALUES > 9999)
    assert mask.IsSameImageGeometryAs(in_itk(), 1e-3, 1e-4)


def test_a_smaller_result_covers_the_same_extent(tmp_path):
    fullres.imwrite(tmp_path / "b.nii", torch.ones(25, 10, 4), like=save(tmp_path / "a.nii"))
    result, source = (nibabel.load(tmp_path / name) for name in ("b.nii", "a.nii"))
    for form in "get_qform", "get_sform":
        for side in 0, 1:
            got, want = (
                getattr(image, form)() @ [*(np.array(image.shape) * side - 0.5), 1]
                for image in (result, source)
            )
            np.testing.assert_allclose(got, want, atol=1e-4)


def test_classes_are_the_fourth_axis_of_a_nifti(tmp_path):
    scores = torch.rand(1, 3, 50, 40, 12)
    fullres.imwrite(tmp_path / "b.nii", scores, like=save(tmp_path / "a.nii"))
    assert_same(scores[0].movedim(0, -1), nibabel.load(tmp_path / "b.nii").dataobj)


def test_a_nifti_without_a_source_keeps_the_order_of_its_axes(tmp_path):
    fullres.imwrite(tmp_path / "a.nii", VALUES, pixel_size=SPACING)
    assert check(tmp_path / "a.nii", VALUES).pixel_size == SPACING
    with pytest.raises(UsageError, match="Name them"):
        fullres.imwrite(tmp_path / "a.nii", torch.ones(2, 9, 9, 9))


def test_a_nifti_in_colour(tmp_path):
    values = pixels(20, 30, 10, 3)
    rgb = values.view([(name, "u1") for name in "RGB"])[..., 0]
    nibabel.save(nibabel.Nifti1Image(rgb, np.eye(4)), tmp_path / "a.nii")
    assert check(tmp_path / "a.nii", values).axes == "XYZS"


def test_minc_has_its_scaling(tmp_path):
    itk.WriteImage(in_itk(), path := tmp_path / "a.mnc")
    with pytest.importorskip("h5py").File(path, "r+") as file:
        file["minc-2.0/image/0/image-max"][...] = 7
    image = nibabel.load(path)
    info = check(path, np.asarray(image.dataobj))
    assert fullres.imread(path).max() <= 7
    np.testing.assert_allclose(info.affine, image.affine)


@pytest.mark.parametrize("name", ["a.mrc", "a.map.gz", "a.rec.bz2"])
def test_mrc(tmp_path, name):
    packing = {".gz": "gzip", "bz2": "bzip2"}.get(name[-3:])
    with pytest.importorskip("mrcfile").new(tmp_path / name, VALUES, packing) as file:
        file.set_extended_header(np.zeros(100, "u1"))
        file.voxel_size = SPACING
    info = check(tmp_path / name, VALUES)
    assert (info.axes, info.pixel_size, info.unit) == ("ZYX", SPACING[::-1], "Å")


def test_each_dicom_slice_has_its_own_rescaling(tmp_path):
    for depth in range(3):
        scaling = {"RescaleSlope": 0.5 + depth, "RescaleIntercept": -1024}
        save_dicom(tmp_path / f"{depth}.dcm", VALUES[depth], depth, **scaling)
    shutil.copy(tmp_path / "1.dcm", tmp_path / "1 (copy).dcm")
    (tmp_path / "notes.txt").write_text("contrast")
    want = VALUES[:3] * np.array([0.5, 1.5, 2.5])[:, None, None] - 1024
    check(tmp_path, want)
    check(tmp_path / "2.dcm", want[2])


def test_a_dicom_file_with_frames(tmp_path):
    assert check(save_dicom(tmp_path / "a", VALUES, FrameTime=40), VALUES).axes == "TYX"


def test_a_folder_with_two_series_and_one_with_two_echoes(tmp_path):
    save_series(tmp_path, SeriesNumber=1, SeriesDescription="T1")
    for echo in 2, 1:
        about = {"SeriesNumber": 2, "SeriesDescription": "T2", "SeriesInstanceUID": "1.2.4"}
        save_series(
            tmp_path, range(3), EchoNumbers=echo, RescaleSlope=echo, RescaleIntercept=0, **about
        )
    with pytest.raises(UsageError, match=r"holds 2 images.*'T1'.*'T2'"):
        fullres.imread(tmp_path)
    assert check(tmp_path, np.stack([VALUES[:3], VALUES[:3] * 2.0]), series="T2").axes == "TZYX"


def test_a_missing_dicom_slice_gives_no_wrong_position(tmp_path):
    folder = save_series(tmp_path / "ct", [0, 1, 2, 4, 5])
    with pytest.warns(UserWarning, match="2 to 4 mm apart"):
        info = fullres.iminfo(folder)
    assert info.affine is None
    with pytest.raises(UsageError, match="unevenly spaced"):
        fullres.imwrite(tmp_path / "a.nii", torch.ones(info.shape), like=info)


@pytest.mark.parametrize("name", ["a.nrrd", "packed.nrrd", "a.mha", "packed.mha", "dicom"])
def test_a_cut_volume(tmp_path, name):
    path = save(tmp_path / name)
    file = path / "IM_5" if path.is_dir() else path
    file.write_bytes(file.read_bytes()[:-2000])
    with pytest.raises(ImageFileError, match=file.name):
        fullres.imread(path).sum().item()


@pytest.mark.parametrize("suffix", ["png", "TIF"])
def test_a_folder_of_slices(tmp_path, suffix):
    values = pixels(12, 40, 50, 3)
    for z, plane in enumerate(values):
        Image.fromarray(plane).save(tmp_path / f"day 3 z{z}_c1.{suffix}")
    (tmp_path / f"._day 3 z0_c1.{suffix}").write_bytes(b"macOS")
    assert check(tmp_path, values).axes == "ZYXS"
    for z in 0, 1, 3:
        Image.fromarray(values[z, ..., 0]).save(tmp_path / f"day 3 z{z}_c2.{suffix}")
    with pytest.raises(UsageError, match=r"holds 2 images.*day 3 z\*_c2"):
        fullres.imread(tmp_path)
    with pytest.warns(UserWarning, match="a gap after day 3 z1_c2"):
        check(tmp_path, values[[0, 1, 3], ..., 0], series=1)
    Image.new("RGB", (9, 9)).save(tmp_path / f"day 3 z12_c1.{suffix}")
    with pytest.raises(ImageFileError, match=r"z12_c1.* is \(9, 9, 3\)"):
        fullres.imread(tmp_path, series=0)


def test_czi(tmp_path):
    czi, values = pytest.importorskip("pylibCZIrw.czi"), pixels(2, 3, 40, 50, dtype="u2")
    with czi.create_czi(str(tmp_path / "a.czi")) as file:
        for scene, c, z in np.ndindex(2, 2, 3):
            file.write(values[c, z] + scene, (30 * scene - 9, 7), {"C": c, "Z": z}, scene=scene)
        file.write_metadata(scale_x=0.25e-6, scale_y=0.5e-6, scale_z=2e-6)
    for scene in 0, 1:
        info = check(tmp_path / "a.czi", values + scene, series=scene)
    assert (info.axes, info.pixel_size) == ("CZYX", pytest.approx((2, 0.5, 0.25)))
    with czi.create_czi(str(tmp_path / "b.czi")) as file:
        for left in 0, 60:
            file.write(pixels(40, 50, 3), (left, 0))
    rgb = pixels(40, 50, 3)[..., ::-1]
    check(tmp_path / "b.czi", np.hstack([rgb, np.full((40, 10, 3), 255, "u1"), rgb]))
