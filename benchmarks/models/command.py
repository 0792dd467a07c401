"""Checks unedited models for exactness and for memory, on the CPU. Rewrites docs/models.md."""

import argparse
import fnmatch
import json
import multiprocessing
import os
import time
import traceback
import warnings
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from fullres.sizes import MIB

from .. import machine
from ..markdown import has_markers, markers
from ..trial import OutOfTime, perform
from . import exactness, memory, page
from .catalogue import CATALOGUE, KERAS, LIBRARIES, group_of

PARTS = ("exact", "plain", "budgeted")
_ROOT = Path(__file__).parent


@dataclass(frozen=True)
class Trial:
    name: str
    part: str
    side: int
    budget: int | None = None
    spill_dir: str | None = None
    device: str = "cpu"


def main(argv=None):
    args = _parse(argv)
    args.results.mkdir(parents=True, exist_ok=True)
    try:
        _run(args)
    except OutOfTime:
        print("The time is up. Run the same command again to measure the rest.")
    results = {name: _saved(args, name) for name in CATALOGUE}
    page.rewrite(args.page, results)
    print(f"{page.summary(results)}\nWrote {args.page}.")
    return int(any(page.is_defect(results[name]) for name in args.models))


def _parse(argv):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument(
        "--models", nargs="+", default=["*"], metavar="PATTERN", help="such as 'timm.*' or '*.UNet'"
    )
    parser.add_argument(
        "--parts", nargs="*", choices=PARTS, default=PARTS, help="none only rewrites the page"
    )
    parser.add_argument("--again", action="store_true", help="also measure parts that are saved")
    parser.add_argument("--minutes", type=float, default=120, help="default: %(default)s")
    parser.add_argument("--results", type=Path, default=_ROOT / "results", metavar="FOLDER")
    parser.add_argument(
        "--page", type=Path, default=_ROOT.parents[1] / "docs" / "models.md", metavar="FILE"
    )
    parser.add_argument("--spill-dir", metavar="FOLDER")
    args = parser.parse_args(argv)
    for pattern in args.models:
        if not fnmatch.filter(CATALOGUE, pattern):
            parser.error(f"no model matches {pattern!r}. There are: {', '.join(CATALOGUE)}")
    args.models = list(dict.fromkeys(n for p in args.models for n in fnmatch.filter(CATALOGUE, p)))
    if not (args.page.is_file() and has_markers(args.page)):
        parser.error(f"{args.page} must hold the lines {' and '.join(markers())}")
    try:
        args.libraries = {name: _library(name) for name in args.models if args.parts}
    except PackageNotFoundError as error:
        parser.error(f"{error.name} is not installed: pip install -e '.[dev,test-tensorflow]'")
    return args


def _library(name):
    distribution = LIBRARIES[group_of(name)][1]
    return f"{distribution} {version(distribution)}"


def _run(args):
    deadline, hardware = time.monotonic() + 60 * args.minutes, machine.describe()
    _preload(args.libraries)
    for name, library in args.libraries.items():
        setting = {"machine": hardware, "library": library}
        for part in (part for part in PARTS if part in args.parts):
            record = _saved(args, name)
            trial, old = _trial(args, name, part, record), record.get(part)
            current = old and setting.items() <= old.items() and not old.get("crashed")
            if trial is None or (current and not args.again):
                continue
            result = perform(_measure, trial, deadline - time.monotonic())
            if result.get("error") is True:  # as `perform` marks a process that died
                result["crashed"] = result.pop("error")
            record[part] = {**result, "side": trial.side, "budget": trial.budget, **setting}
            _path(args, name).write_text(json.dumps(record, indent=1) + "\n")
            print(f"{name} {part}: {page.outcome(part, record)}", flush=True)


def _preload(names):
    """Start the server that `perform` forks from, so that each library is imported once."""
    if names and "forkserver" in multiprocessing.get_all_start_methods():
        from multiprocessing import forkserver

        modules = sorted({LIBRARIES[group_of(name)][0] for name in names})
        forkserver.set_forkserver_preload(
            ["torch._dynamo", __name__, *modules, f"{__package__}.frozen"]
        )
        forkserver.ensure_running()


def _trial(args, name, part, record):
    """None if it cannot be set up yet."""
    architecture = CATALOGUE[name]
    if part != "budgeted":
        return Trial(name, part, architecture.tiny if part == "exact" else architecture.side)
    if "peak_bytes" not in record.get("plain", {}):
        return None
    quarter = record["plain"]["peak_bytes"] // 4 // MIB * MIB
    return Trial(name, part, architecture.side, quarter, args.spill_dir)


def _measure(trial):
    warnings.simplefilter("ignore")
    architecture = CATALOGUE[trial.name]
    exact, peak = exactness.measure, memory.measure
    if group_of(trial.name) == KERAS:
        os.environ["KERAS_BACKEND"] = "tensorflow"
        from .in_keras import measure_exactness as exact
        from .in_keras import measure_memory as peak
    try:
        if trial.part == "exact":
            result = exact(architecture)
        else:
            result = peak(architecture, trial.side, trial.budget, trial.spill_dir)
    except Exception as error:
        traceback.print_exc()
        return {"failure": f"{type(error).__name__}: {error}", "crashed": True}
    return {**result, "cpu_seconds": round(time.process_time(), 1)}


def _path(args, name):
    return args.results / f"{name}.json"


def _saved(args, name):
    """The parts of the model's record, less those made at another size or budget."""
    path = _path(args, name)
    stored, record = json.loads(path.read_text()) if path.exists() else {}, {}
    for part in PARTS:
        trial, result = _trial(args, name, part, record), stored.get(part)
        if trial and result and (result["side"], result["budget"]) == (trial.side, trial.budget):
            record[part] = result
    return record
