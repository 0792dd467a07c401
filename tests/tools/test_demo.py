import os
import re
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from PIL import Image

from fullres.cli import main
from fullres.errors import UsageError
from fullres.tools.demo import image
from fullres.tools.demo.job import Crash, DemoJob, DemoResult
from fullres.tools.demo.render import compare

RAMP = np.tile(np.linspace(0, 255, 256), (20, 1))
PLAIN = DemoResult("cpu", 2000, [1.0], [0.5], [3.0, 4.0], rounding=1e-4)
BUDGETED = DemoResult(
    "cpu", 300, [1.0], [0.5], [3.0, 4.001], float64_difference=1e-14, budget_bytes=400, ops_tiled=9
)


@pytest.mark.slow
def test_both_runs_train_and_agree(tmp_path, capfd):
    Image.fromarray(image.generate(203, 150)).save(tmp_path / "small.png")
    status = main.main(
        ["demo", str(tmp_path / "small.png"), "--spill-dir", str(tmp_path / "spill")]
    )
    out, errors = capfd.readouterr()
    assert status == 0, out + errors
    losses = [float(loss) for loss in re.findall(r"step \d  loss (\S+)", out)]
    assert losses[:3] == pytest.approx(losses[3:], rel=1e-3)
    assert losses[2] < losses[0]
    assert float(re.search(r"(\S+)  plain PyTorch itself", out)[1]) < 1e-2
    assert not list((tmp_path / "spill").iterdir())


@pytest.mark.heavy
@pytest.mark.skipif(os.name == "nt", reason="Windows reports a closed pipe as EINVAL")
def test_a_pipe_that_closes_during_training_ends_it_quietly(tmp_path):
    Image.fromarray(image.generate(64, 64)).save(tmp_path / "small.png")
    command = [sys.executable, "-m", "fullres", "demo", tmp_path / "small.png"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as demo:
        next(line for line in demo.stdout if b"with a budget" in line)
        demo.stdout.close()
        assert (demo.stderr.read(), demo.wait()) == (b"", 141)


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGB", "RGBA", "CMYK"])
def test_reads_every_colour_mode(tmp_path, mode):
    Image.fromarray(RAMP.astype(np.uint8)).convert(mode).save(tmp_path / "a.tif")
    assert np.array_equal(image.read(str(tmp_path / "a.tif")), np.dstack([RAMP] * 3))


@pytest.mark.parametrize(
    ("name", "dtype"), [("a.png", np.uint16), ("a.tif", np.int32), ("a.tif", np.float32)]
)
def test_deep_images_are_scaled_and_not_clipped(tmp_path, name, dtype):
    values = (RAMP * 16 + 300).astype(dtype)
    if dtype is np.float32:
        values[0, 0] = np.nan
    Image.fromarray(values).save(tmp_path / name)
    assert np.array_equal(image.read(str(tmp_path / name)), np.dstack([RAMP] * 3))


def test_refuses_tiny_and_truncated_images(tmp_path):
    path = tmp_path / "a.png"
    Image.new("RGB", (500, 3)).save(path)
    with pytest.raises(UsageError, match="500 x 3"):
        image.read(str(path))
    Image.fromarray(image.generate(64, 64)).save(path)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(UsageError, match="truncated"):
        image.read(str(path))


def test_memory_limits_an_image_and_pillows_guard_does_not(tmp_path, monkeypatch):
    Image.new("RGB", (100, 100)).save(tmp_path / "a.png")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert image.read(str(tmp_path / "a.png")).shape == (100, 100, 3)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1000))
    with pytest.raises(UsageError, match="more than is free"):
        image.read(str(tmp_path / "a.png"))


def test_the_plain_run_is_skipped_when_it_cannot_fit(tmp_path, monkeypatch):
    from fullres.tools.demo.worker import measure

    np.save(tmp_path / "pixels.npy", image.generate(64, 64))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1000))
    plain = measure(DemoJob(tmp_path / "pixels.npy", 1, "cpu", None, None))
    assert isinstance(plain, Crash)
    text, kept_promises = compare(plain, BUDGETED)
    assert kept_promises
    assert "not tried, as it needs about" in text
    assert "float32" not in text


@pytest.mark.parametrize(
    ("change", "phrase", "kept"),
    [
        ({}, "2.0e-04  fullres, float32", True),
        ({"ops_tiled": 0}, "Everything fitted", True),
        ({"peak_bytes": 401}, "WENT OVER", False),
        ({"gradient": [3.0, 4.1]}, "MORE than rounding", False),
        ({"gradient": [3.0, float("nan")]}, "MORE than rounding", False),
        ({"float64_difference": 1e-6}, "MORE than rounding", False),
    ],
)
def test_the_verdict_follows_the_figures(change, phrase, kept):
    text, kept_promises = compare(PLAIN, replace(BUDGETED, **change))
    assert phrase in text
    assert kept_promises is kept
