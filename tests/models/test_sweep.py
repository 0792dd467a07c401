"""A quick slice of `python -m benchmarks.models`, and the parts of it that judge."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT))

from benchmarks.models import command, exactness, page  # noqa: E402
from benchmarks.models.architecture import unsilence  # noqa: E402
from benchmarks.models.catalogue import ALL_PAIRS, CATALOGUE, LIBRARIES, group_of  # noqa: E402
from fullres.sizes import GIB  # noqa: E402

SLICE = [
    "torchvision.SwinTransformer3d",
    "timm.convnextv2_atto",
    "monai.UNet",
    "smp.FPN",
    "transformers.Swin2SR",
    "transformers.VideoMAE",
    "all-pairs.box_iou",
]
EMPTY_PAGE = "before\n<!-- results: begin -->\nstale\n<!-- results: end -->\nafter\n"


@pytest.mark.one_in(3)
@pytest.mark.slow
@pytest.mark.parametrize("name", SLICE)
def test_exact_with_tiles_forced(name):
    pytest.importorskip(LIBRARIES[group_of(name)][0])
    result = exactness.measure(CATALOGUE[name])
    assert exactness.is_exact(result), result
    assert result["silent"] == 0
    assert set(result["ops_whole"]) <= {"arange"}


@pytest.mark.slow
def test_a_slightly_wrong_rule_is_noticed(monkeypatch):
    from fullres.ops.aten import reduction

    total = reduction.total
    monkeypatch.setattr(reduction, "total", lambda *args: total(*args) * (1 + 1e-6))
    result = exactness.measure(CATALOGUE["monai.UNet"])
    assert not exactness.is_exact(result)


def test_no_branch_starts_silent():
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.LayerNorm(4))
    model.scale = nn.Parameter(torch.full((4, 1, 1), 1e-6))
    for weight in (model[0].weight, model[1].weight):
        nn.init.zeros_(weight)
    unsilence(model)
    assert min(model.scale.min(), model[1].weight.min()) >= 0.25
    assert model[0].weight.std() > 0.1
    assert model[2].weight.eq(1).all()


@pytest.mark.parametrize(
    ("plain_peak", "budgeted", "fits", "is_defect"),
    [
        (4 * GIB, {"peak_bytes": GIB, "loss": 2.0}, True, False),
        (4 * GIB, {"peak_bytes": GIB + 1, "loss": 2.0}, False, True),
        (4 * GIB, {"peak_bytes": GIB, "loss": 2.1}, False, True),
        (3 * GIB, {"peak_bytes": GIB // 2, "loss": 2.0}, False, True),
        (4 * GIB, {"failure": "out of memory", "op": "sort"}, False, False),
        (4 * GIB, {"failure": "its process ended"}, False, True),
    ],
)
def test_what_counts_as_fitting(plain_peak, budgeted, fits, is_defect):
    record = {
        "plain": {"peak_bytes": plain_peak, "loss": 2.0},
        "budgeted": {**budgeted, "budget": plain_peak // 4},
    }
    assert (page.fits(record), page.is_defect(record)) == (fits, is_defect)
    assert ("**" in page.outcome("plain", record) + page.outcome("budgeted", record)) != fits


def test_the_manual_shows_the_saved_results(tmp_path):
    manual, copy = ROOT / "docs" / "models.md", tmp_path / "models.md"
    copy.write_bytes(manual.read_bytes())
    command.main(["--parts", "--page", str(copy)])
    assert copy.read_text("utf-8") == manual.read_text("utf-8")
    assert sum(group_of(name) != ALL_PAIRS for name in CATALOGUE) >= 60


def test_an_unknown_model_is_refused(capsys):
    with pytest.raises(SystemExit):
        command.main(["--models", "timm.resnet9000"])
    assert "no model matches 'timm.resnet9000'" in capsys.readouterr().err


@pytest.mark.heavy
@pytest.mark.slow
def test_the_command_measures_what_is_missing(tmp_path):
    name, manual = "all-pairs.complete_box_iou", tmp_path / "page.md"
    manual.write_text(EMPTY_PAGE)
    options = ["--models", name, "--parts", "exact", "--results", tmp_path, "--page", manual]
    script = "from benchmarks.models.command import main; raise SystemExit(main() or main())"
    done = subprocess.run(
        [sys.executable, "-c", script, *options], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count(f"{name} exact:") == 1, "the second run must find it saved"
    error = json.loads((tmp_path / f"{name}.json").read_text())["exact"]["error"]
    text = manual.read_text("utf-8")
    assert f"| {error:.0e} |" in text
    assert "| all-pairs matrices | 4 | 1 | 0 | 4 |" in text
    assert (text[:7], text[-6:], "stale" in text) == ("before\n", "after\n", False)
