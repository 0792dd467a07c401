"""Tests and times fullres on this machine's GPU, sweeps the planner, and writes one JSON file."""

import argparse
import json
import math
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import psutil
import torch

import fullres
from fullres.sizes import GIB, format_size

from .. import machine
from ..trial import OutOfTime, Trial, perform
from . import models, steps, sweep, tests
from .bench import Bench

# Each yields records. They take turns, so that each gets its share of the time on a slow GPU.
PARTS = {
    "tests": (tests, 0.2),
    "steps": (steps, 0.4),
    "sweep": (sweep, 0.25),
    "models": (models, 0.15),
}
_FORMAT = 1
_FULL_SIZE = 21.5 * GIB  # of VRAM, in which the largest plain step fits
_SCALES = 20  # A smaller GPU gets a whole number of twentieths of the pixels.
_PROBE_SECONDS = 120


def main(argv=None):
    args = _parse(argv)
    began = time.monotonic() - (time.time() - psutil.Process().create_time())  # before the imports
    device = perform(machine.probe_gpu, Trial("", (), device=args.device), _PROBE_SECONDS)
    if "failure" in device:
        sys.exit(f"Cannot use {args.device}: {device['failure']}.")
    fitting = math.floor(_SCALES * device["free_bytes"] / _FULL_SIZE) / _SCALES
    if not (scale := args.scale or min(1.0, fitting)):
        sys.exit(f"Only {format_size(device['free_bytes'])} of VRAM is free. Close other programs.")
    card = sys.modules.get("card_kernels")
    has_values = not (card and card.DRY)
    results = {
        "format": _FORMAT,
        "fullres": fullres.__version__,
        "machine": machine.describe(),
        "free_ram_bytes": psutil.virtual_memory().available,
        "gpu": {**device, "simulated": card is not None, "has_values": has_values},
        "scale": scale,
        "unfinished": list(args.only),
        **{part: [] for part in PARTS},
    }
    print(f"{device['name']}, {format_size(device['free_bytes'])} free. {results['machine']}.")
    bench = Bench(args.device, scale, has_values, 60 * args.minutes, began, args.spill_dir)
    try:
        _take_turns(bench, results, args.out)
    except OutOfTime:
        print(
            f"The time is up. Raise --minutes for the rest of: {', '.join(results['unfinished'])}."
        )
    finally:
        _save(results, bench, args.out)
    errors = [record for part in PARTS for record in results[part] if record.get("error")]
    print("".join(f"FAILED {record['name']}: {record['failure']}\n" for record in errors), end="")
    print(f"Wrote {args.out}. For its tables: python -m benchmarks.gpu.tables {args.out}")
    return 1 if errors else 0


def _take_turns(bench, results, path):
    """Run the next job of whichever part has had the least of its share, until all are done."""
    unfinished = results["unfinished"]
    queues = {part: PARTS[part][0].records(bench) for part in unfinished}
    spent = dict.fromkeys(unfinished, 0.0)
    while unfinished:
        part, began = min(unfinished, key=lambda p: spent[p] / PARTS[p][1]), time.monotonic()
        if (record := next(queues[part], None)) is None:
            unfinished.remove(part)
            continue
        spent[part] += time.monotonic() - began
        results[part].append(record)
        _save(results, bench, path)
        print(f"{part}: {record['name']}: {_outcome(record)}", flush=True)


def _outcome(record):
    if "failure" in record:
        return record["failure"]
    if "passed" in record:
        return f"{record['passed']} passed and {record['skipped']} skipped, of {record['selected']}"
    return f"{record['seconds']:.3f} s a step in {format_size(record['peak_bytes'])}"


def _save(results, bench, path):
    results["seconds"] = round(time.monotonic() - bench.began)
    path.write_text(json.dumps(results, indent=1) + "\n", "utf-8")


def _parse(argv):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--out", type=Path, default="fullres-gpu.json", help="default: %(default)s")
    parser.add_argument("--minutes", type=float, default=7.5, help="default: %(default)s")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--device", type=int, default=0, metavar="INDEX", help="default: 0")
    parser.add_argument(
        "--scale", type=float, help="share of the manual's pixels; default: as many as fit, up to 1"
    )
    parser.add_argument("--spill-dir", metavar="FOLDER")
    args = parser.parse_args(argv)
    if not args.minutes > 0 or not (args.scale is None or args.scale > 0):
        parser.error("--minutes and --scale must be above 0")
    if args.out.is_dir() or not args.out.parent.is_dir():
        parser.error(f"--out must name a file in a folder that exists, and not {args.out}")
    if not 0 <= args.device < torch.cuda.device_count():
        parser.error(f"PyTorch sees no GPU {args.device}; `fullres doctor` says why")
    if "tests" in args.only and find_spec("pytest") is None:
        parser.error("the tests need pytest: pip install pytest")
    args.device, args.only = f"cuda:{args.device}", list(dict.fromkeys(args.only))
    return args
