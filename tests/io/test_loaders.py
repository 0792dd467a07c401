"""A data loader's workers send descriptions, and decode nothing."""

import json
import multiprocessing
import subprocess
import sys
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from harness import is_virtual
from images import Slides, augmented, pixels, save_tiff, with_sum
from torch.utils.data import DataLoader

import fullres
from fullres.dispatch.files import unbounded

METHODS = [
    pytest.param(name, marks=[pytest.mark.slow] * (name == "spawn"))
    for name in ("fork", "spawn")
    if name in multiprocessing.get_all_start_methods()
]


@pytest.fixture(scope="module")
def slide(tmp_path_factory):
    values, path = (
        np.tile(pixels(500, 500, 3), (3, 3, 1)),
        tmp_path_factory.mktemp("slide") / "a.tif",
    )
    return save_tiff(path, values, tile=(256, 256)), torch.tensor(values)


@pytest.mark.parametrize("method", METHODS)
def test_a_batch_arrives_without_its_pixels(slide, method, device, decoded):
    with fullres.budget("256MiB", device=device):
        torch.ones(1, device=device)
        data = Slides([slide[0], fullres.imread(slide[0])[None][0]])
        loader = DataLoader(
            data, 2, num_workers=1, multiprocessing_context=method, pin_memory=device == "cuda"
        )
        ((batch, decoded_in_worker),) = loader
        assert type(batch) is torch.Tensor
        assert is_virtual(batch := batch.to(device))
        assert not decoded
        assert not decoded_in_worker.any()
        assert torch.equal(batch[1, :, ::9].cpu(), augmented(slide[1])[:, ::9])
        assert torch.equal(batch[0, :, ::9], batch[1, :, ::9])


def normalised(batch):
    x = torch.stack([sample for sample, _ in batch]).double()
    return torch.nn.functional.interpolate(
        (x - x.mean()) / x.std(), scale_factor=0.75, mode="bilinear"
    )


@pytest.mark.parametrize("method", METHODS[:1])
@pytest.mark.parametrize("budget", [nullcontext, lambda: fullres.budget("512MiB", device="cpu")])
def test_statistics_and_resizing_leave_it_in_the_file(slide, method, budget):
    want = normalised([(augmented(slide[1]), 0)])
    with budget():
        (got,) = DataLoader(
            Slides([slide[0]]), num_workers=1, multiprocessing_context=method, collate_fn=normalised
        )
        assert unbounded.record_of(got) or is_virtual(got)
        torch.testing.assert_close(got[..., :99, :], want[..., :99, :])


@pytest.mark.one_in(3)
@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("suffix", ["h5", "zarr", "nii.gz", "npy", "scn"])
def test_every_format_is_opened_again_in_the_other_process(tmp_path, slide, suffix, method):
    path, values = tmp_path / f"a.{suffix}", slide[1].numpy()
    if suffix == "h5":
        with pytest.importorskip("h5py").File(path, "w") as file:
            file.create_dataset("raw", data=values, chunks=True)
    elif suffix == "nii.gz":
        pytest.importorskip("nibabel").Nifti1Image(values, np.eye(4)).to_filename(path)
    elif suffix == "scn":
        pytest.importorskip("openslide")
        save_tiff(path, values)
    else:
        pytest.importorskip("numpy" if suffix == "npy" else "zarr")
        fullres.imwrite(path, slide[1])
    with fullres.budget("512MiB", device="cpu"):
        image = fullres.imread(path)
        assert image[0, 0, 0] == values[0, 0, 0]  # so this process has the file open
        loader = DataLoader(
            [image], num_workers=1, multiprocessing_context=method, collate_fn=with_sum
        )
        ((got, total),) = loader
        assert is_virtual(got)
        assert torch.equal(got, slide[1])
        assert total == values.sum()


SCRIPT = """
import sys, torch, fullres
class Slides(torch.utils.data.Dataset):
    def __len__(self):
        return 2
    def __getitem__(self, index):
        return fullres.imread(sys.argv[1]).permute(2, 0, 1).float() / 255
def seed(worker):
    pass
if __name__ == "__main__":
    model = torch.nn.Conv2d(3, 4, 3)
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    start = seed if sys.argv[2] == "seeded" else None
    for batch in torch.utils.data.DataLoader(Slides(), num_workers=2, worker_init_fn=start):
        model(batch).square().mean().backward()
        optimiser.step()
"""


def run_tool(tmp_path, *words):
    (tmp_path / "train.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "fullres", *map(str, words)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.one_in(2)
@pytest.mark.slow
@pytest.mark.parametrize("workers", ["plain", "seeded"])
def test_estimate_reads_no_pixels(tmp_path, workers):
    """Every tile of this file is damaged."""
    tiles = (b"no pixels" for _ in range(40 * 40))
    path = save_tiff(
        tmp_path / "a.tif", tiles, shape=(20480, 20480, 3), dtype="u1", tile=(512, 512)
    )
    said = json.loads(run_tool(tmp_path, "estimate", "--json", "train.py", path, workers))
    assert said["peak_bytes"] > 20480**2 * 4 * (3 + 4)


@pytest.mark.heavy
@pytest.mark.slow
def test_verify_agrees(tmp_path, slide):
    assert "same" in run_tool(tmp_path, "verify", "train.py", slide[0], "plain")


def with_torchvision(image):
    from torchvision import tv_tensors
    from torchvision.transforms import v2

    types = {tv_tensors.Image: torch.float64, "others": None}
    steps = v2.RandomVerticalFlip(1), v2.RandomCrop(1400), v2.ToDtype(types, scale=True)
    image = image.permute(2, 0, 1)
    return v2.Compose(steps)(v2.ToImage()(image), tv_tensors.Mask(image.flip(0)))


def with_monai(image):
    from monai import transforms

    steps = transforms.RandFlip(1.0, 0), transforms.ScaleIntensity(), transforms.RandRotate90(1.0)
    return [transforms.Compose(steps).set_random_state(0)(image.permute(2, 0, 1).float())]


def with_noise(image):
    x = image.permute(2, 0, 1).double()
    return (
        x + torch.randn_like(x),
        torch.rand_like(x.contiguous()),
        x.float()[1:].clone().normal_(3),
        torch.rand(3),
    )


class Transformed(torch.utils.data.Dataset):
    def __init__(self, source, transform, count=2):
        self.source, self.transform, self.count = source, transform, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        torch.manual_seed(index)
        source = self.source
        return self.transform(source.clone() if torch.is_tensor(source) else fullres.imread(source))


@pytest.mark.parametrize("method", METHODS[:1])
@pytest.mark.parametrize(
    "transform", [with_torchvision, with_noise, pytest.param(with_monai, marks=pytest.mark.slow)]
)
def test_common_transforms_leave_it_in_the_file(slide, method, transform):
    is_monai = transform is with_monai
    loader = pytest.importorskip("monai.data").DataLoader if is_monai else DataLoader
    pytest.importorskip("torchvision")
    (wanted,) = loader(Transformed(slide[1], transform, 1))
    with fullres.budget("1GiB", device="cpu"):
        (batch,) = loader(
            Transformed(slide[0], transform, 1), num_workers=1, multiprocessing_context=method
        )
        for got, want in zip(
            *[[each] if is_monai else each for each in (batch, wanted)], strict=True
        ):
            assert type(got) is type(want)
            assert is_virtual(got) or got.numel() == 3
            assert torch.equal(got, want)
        if is_monai:
            assert torch.equal(batch.affine, wanted.affine)
            assert len(batch.applied_operations[0]) == len(wanted.applied_operations[0]) > 0


def patch_of(image, side):
    return image[7 : 7 + side, 5 : 5 + side].flip(1).permute(2, 0, 1).float()


@pytest.mark.parametrize("method", METHODS[:1])
@pytest.mark.parametrize(
    ("side", "count", "is_lazy"), [(900, 1, True), (400, 8, True), (400, 2, False)]
)
def test_a_batch_of_patches_is_computed_by_its_worker_only_if_it_is_small(
    slide, method, side, count, is_lazy
):
    transform = partial(patch_of, side=side)
    with fullres.budget("64MiB", device="cpu"):
        data = Transformed(slide[0], transform, count)
        (batch,) = DataLoader(data, count, num_workers=1, multiprocessing_context=method)
        assert is_virtual(batch) == is_lazy
        assert torch.equal(batch[-1, 0], transform(slide[1])[0])


def through_numpy(image):
    return image.numpy()[:9].copy()


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_a_step_that_reads_all_pixels_is_named_once(slide, monkeypatch):
    monkeypatch.setattr(unbounded, "_LARGE", 1 << 20)
    monkeypatch.setattr("fullres.compat.loaders._said", [])
    data = Transformed(slide[0], through_numpy, 4)
    loader = DataLoader(data, num_workers=2, multiprocessing_context="fork")
    with pytest.warns(UserWarning, match="needs all pixels") as said:
        batches = [*loader, *loader]
    (warning,) = [each for each in said if "fullres" in str(each.message)]
    assert (warning.filename, warning.lineno) == (
        __file__,
        through_numpy.__code__.co_firstlineno + 1,
    )
    assert all(torch.equal(batch[0], slide[1][:9]) for batch in batches)
