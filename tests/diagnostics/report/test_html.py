import json
import os
import re
import shutil
import subprocess
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fullres import Report
from fullres.diagnostics.report.schema import MemorySample
from fullres.sizes import format_size

SAMPLE = Path(__file__).with_name("format1.json")
AWKWARD = "R&D \"<b>1<b>\" <img src='a'> données"
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")


class Parsed(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += [name for name, _ in attributes]

    def handle_data(self, data):
        self.text += data


def with_text(data, text):
    if isinstance(data, dict):
        return {key: with_text(each, text) for key, each in data.items()}
    if isinstance(data, list):
        return [with_text(each, text) for each in data]
    return data + text if isinstance(data, str) else data


def report_with(text):
    return Report._from_json(with_text(json.loads(SAMPLE.read_bytes()), text))


def test_names_and_paths_stay_text():
    tame, awkward = (Parsed(report_with(text).to_html()) for text in ("x", AWKWARD))
    assert (awkward.tags, awkward.attributes) == (tame.tags, tame.attributes)
    assert awkward.text.count(AWKWARD) > 10


def test_a_path_that_is_not_unicode_can_be_saved(tmp_path):
    report = report_with("\udcff")
    report.save(tmp_path / "r.html")
    report.save(tmp_path / "r.json")
    assert "train.py\\udcff" in (tmp_path / "r.html").read_text("utf-8")
    assert Report.load(tmp_path / "r.json") == report


def test_the_page_needs_nothing_else():
    page = Report.load(SAMPLE).to_html()
    parsed = Parsed(page)
    assert not {"script", "link", "img", "iframe"} & set(parsed.tags)
    assert not {"src", "href"} & set(parsed.attributes)
    assert not re.search(r"url\(|@import", page)


def test_a_notebook_gets_the_page_with_styles_that_reach_nothing_else():
    formatters = pytest.importorskip("IPython.core.formatters")
    report = Report.load(SAMPLE)
    shown, _ = formatters.DisplayFormatter().format(report)
    assert shown["text/plain"] == str(report)
    assert shown["text/html"] in report.to_html()
    assert "<html" not in shown["text/html"]
    style = re.sub(r":is\(.*?\)|@media.*", "", shown["text/html"].partition("</style>")[0])
    selectors = ",".join(re.findall(r"([^{}]+)\{", style)).split(",")
    assert len(selectors) > 30
    assert [selector for selector in selectors if ".fr-" not in selector] == []


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"device": "none", "budget_bytes": 0}, "No work reached a device"),
        ({"timeline": (MemorySample(0, 0, 0, 0),)}, "far above"),
        (
            {
                "seconds": 6e5,
                "timeline": (MemorySample(0, 1, 2, 0), MemorySample(5e5, 1 << 41, 9, 0)),
            },
            "6 days",
        ),
        ({"device": "cuda:1"}, "the host's times"),
    ],
)
def test_runs_at_the_edges(change, words):
    report = replace(Report("cpu", 1 << 30, 0, 0, 0, 0.0, {}, ()), **change)
    assert words in Parsed(report.to_html()).text


def test_the_summary_and_the_page_give_each_strategy(tmp_path):
    sizes = "kept", "spilled", "recomputed", "tiled", "peak_host", "peak_disk"
    figures = {f"{name}_bytes": (n + 11) << 20 for n, name in enumerate(sizes)}
    report = Report("cuda:0", 1 << 30, 0, 0, 0, 1.0, {"relu": 1}, ())
    report = replace(report, bottleneck="bus", **figures)
    for text in (str(report), Parsed(report.to_html()).text):
        for label, size in ("kept", 11), ("recomputed", 13), ("tiled", 14):
            assert re.search(rf"{label} *{size} MiB", text, re.IGNORECASE)
        assert "up to 15 MiB of RAM and 16 MiB of disk" in text
        assert "set by the PCIe bus" in text
    report.save(tmp_path / "r.json")
    assert Report.load(tmp_path / "r.json") == report


def test_a_run_that_only_recomputed_did_not_fit():
    report = Report("cuda:0", 1 << 30, 0, 0, 0, 1.0, {}, (), recomputed_bytes=1 << 20)
    assert "recomputed 1 MiB" in str(report)
    assert "fitted" not in str(report) + report.to_html()


def test_an_earlier_report_shows_no_figure_that_it_lacks():
    report = Report.load(SAMPLE)
    assert not re.search("kept|pace|spill room", str(report))
    assert "Kept" not in Parsed(report.to_html()).text


@pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")
@pytest.mark.parametrize("dark", [False, True], ids=["light", "dark"])
def test_in_a_browser(tmp_path, dark):
    report = replace(Report.load(SAMPLE), program=AWKWARD)
    report.save(page := tmp_path / "r.html")
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    command = [
        CHROMIUM, "--headless", "--disable-gpu", "--disable-dev-shm-usage", "--no-first-run",
        "--disable-component-update", "--disable-sync", *["--no-sandbox"] * is_root,
        "--disable-background-networking", f"--user-data-dir={tmp_path / 'profile'}",
        f"--blink-settings=preferredColorScheme={int(not dark)}", "--window-size=1000,1000",
        f"--screenshot={tmp_path / 'r.png'}", "--dump-dom", page.as_uri(),
    ]  # fmt: skip
    done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=300, check=True)
    text = Parsed(done.stdout).text
    assert f"Peak {format_size(report.peak_bytes)}" in text
    assert AWKWARD in text
    with Image.open(tmp_path / "r.png") as picture:
        pixels = np.asarray(picture.convert("RGB")).astype(int)
    assert np.median(pixels) < 50 if dark else np.median(pixels) > 230
    red, _, blue = pixels.transpose(2, 0, 1)
    # Only the chart has both the blue of memory in use and the red of the budget all the way.
    chart = slice(pixels.shape[0] // 3, None)
    assert (blue - red > 80)[chart].any(0).mean() > 0.6
    assert (red - blue > 80)[chart].sum(1).max() > 300
