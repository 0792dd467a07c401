"""A data loader's workers send descriptions, and decode nothing."""

import json
import multiprocessing
import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from harness import is_virtual
from images import Slides, augmented, pixels, save_tiff, with_sum
from torch.utils.data import DataLoader

import fullres
from fullres.dispatch import standby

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
        assert standby.record_of(got) or is_virtual(got)
        torch.testing.assert_close(got[..., :99, :], want[..., :99, :])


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


@pytest.mark.slow
def test_verify_agrees(tmp_path, slide):
    assert "same" in run_tool(tmp_path, "verify", "train.py", slide[0], "plain")
