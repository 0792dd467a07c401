import importlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
card = sys.modules.get("card_kernels")
# One interpreter for both, since importing takes longer than the steps do.
SCRIPT = """
import sys
from benchmarks import compare

quick = ["--quick", "--workloads", "unet", "--spill-dir", "{0}"]
saving = [*quick, "--results", "{0}", "--page", "{0}/page.md", "--peers", "offload"]
sys.exit(compare.main(saving) or compare.main(saving))
"""


@pytest.mark.heavy
def test_the_quick_path(tmp_path):
    pytest.importorskip("matplotlib")
    page = tmp_path / "page.md"
    page.write_text("before\n<!-- results: begin -->\nstale\n<!-- results: end -->\nafter\n")
    command = [sys.executable, "-c", SCRIPT.format(tmp_path.as_posix())]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

    assert done.stdout.count("unet offload:") == 1, "the second run must find it saved"
    plain, offload = (
        json.loads((tmp_path / f"unet.{side}.json").read_text()) for side in ("plain", "offload")
    )
    assert offload["gradient_norm"] == pytest.approx(plain["gradient_norm"])
    text = page.read_text("utf-8")
    assert text.startswith("before\n")
    assert text.endswith("after\n")
    assert "stale" not in text
    assert f"| {offload['seconds'] / plain['seconds']:.2f} |" in text
    assert "saved tensors on disk" in (tmp_path / "page.svg").read_text("utf-8")


@pytest.fixture
def tables(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return importlib.import_module("benchmarks.gpu.tables")


@pytest.mark.gpu
@pytest.mark.heavy
@pytest.mark.skipif(bool(card and not card.DRY), reason="too large for the simulated card's values")
def test_a_run_on_a_gpu_stops_in_time_and_leaves_its_figures(tmp_path, tables):
    file = tmp_path / "gpu.json"
    options = "--only", "steps", "sweep", "--scale", "0.25", "--minutes", "2", "--out", file
    done = subprocess.run([sys.executable, "-m", "benchmarks.gpu", *options], cwd=ROOT, timeout=150)
    assert done.returncode == 0
    results = json.loads(file.read_bytes())
    budgeted = [record for record in results["steps"] + results["sweep"] if record["budget_bytes"]]
    assert all(0 < record["peak_bytes"] <= record["budget_bytes"] for record in budgeted)
    assert any(record["moved_bytes"] for record in budgeted)
    assert "`copy_margin`" in tables.tables(results)["gpu-sweep"]


def results_with(models):
    machine = {"gpu": {"name": "A GPU", "simulated": True}, "machine": "a host", "scale": 1}
    return machine | {"unfinished": [], "tests": [], "steps": [], "sweep": [], "models": models}


def model(name, ratio, budget=1 << 30):
    sizes = {"plain_peak_bytes": 3 << 30, "peak_bytes": budget, "budget_bytes": budget}
    seconds = {"plain_seconds": 1, "seconds": ratio, "first_seconds": 3, "over_plain": ratio}
    return {"name": name, "host_bytes": 2 << 30, **sizes, **seconds}


def test_only_marked_tables_are_rewritten(tmp_path, tables, monkeypatch):
    page, file = tmp_path / "page.md", tmp_path / "gpu.json"
    monkeypatch.setattr(tables, "PAGES", [page])
    page.write_text("before\n<!-- gpu-cases: begin -->\nstale\n<!-- gpu-cases: end -->\nafter\n")
    file.write_text(json.dumps(results_with([{"name": "huge", "failure": "does not fit"}])))
    with pytest.raises(SystemExit):
        tables.main([str(file), "--write"])
    assert "stale" in page.read_text()

    models = [model("b", 1.5), model("c", 3), model("a", 1.1), model("roomy", 1, budget=2 << 30)]
    file.write_text(json.dumps(results_with(models)))
    assert tables.main([str(file), "--write"]) == 0
    lines = page.read_text("utf-8").splitlines()
    assert (lines[0], lines[-1]) == ("before", "after")
    assert "simulated time" in lines[3]
    assert lines[5:8] == [
        "| best | a | 3 GiB | 1 GiB | 2 GiB | 1.10 |",
        "| median | b | 3 GiB | 1 GiB | 2 GiB | 1.50 |",
        "| worst | c | 3 GiB | 1 GiB | 2 GiB | 3.00 |",
    ]
