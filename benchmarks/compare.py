"""Time against peak memory on the CPU: fullres and its peers. Rewrites docs/performance.md."""

import argparse
import json
import sys
import time
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path

from fullres.sizes import GIB, MIB, format_size

from . import floor, machine, markdown, page, side
from .peers import PEERS
from .trial import OutOfTime, Trial, perform
from .workloads import SMALL_OPS, WORKLOADS

# In the order of running. The slowest come last, so that a run cut short loses the least.
SIDES = ["plain", "tight", "loose", "throttled", "unneeded", "floor", *list(PEERS)[1:]]
_SLOW = ("lightstream", "compile")
_ROOT = Path(__file__).parent
_UNNEEDED = 16 * GIB
_UNTIL_ASIDE = 3  # steps after the first, by when a budget that is not needed stands aside
_DISK_RATE = 500e6
_SMALL_STEPS = 21  # one such step is too short to time


def main(argv=None):
    args = _parse(argv)
    args.results.mkdir(parents=True, exist_ok=True)
    try:
        sound = _run(args)
    except OutOfTime:
        print("The time is up. Run the same command again to measure the rest.")
        sound = True
    results = {
        name: {
            side_name: record
            for side_name in SIDES
            if (record := _saved(args, name, side_name)) is not None
        }
        for name in WORKLOADS
    }
    results = {name: sides for name, sides in results.items() if "plain" in sides}
    if args.page is None or not results:
        print(page.tables(results))
    else:
        page.rewrite(args.page, results)
        print(f"Wrote {args.page}.")
    return 0 if sound else 1


def _parse(argv):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=["fullres", *SIDES],
        default=SIDES,
        help="fullres stands for tight, loose, throttled and unneeded; none only rewrites the page",
    )
    parser.add_argument("--again", action="store_true", help="also measure sides that are saved")
    parser.add_argument("--minutes", type=float, default=8, help="default: %(default)s")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, as a test")
    parser.add_argument("--results", type=Path, metavar="FOLDER", help="one JSON file per side")
    parser.add_argument("--page", type=Path, metavar="FILE", help="with --quick, none by default")
    parser.add_argument("--spill-dir", metavar="FOLDER")
    args = parser.parse_args(argv)
    if "fullres" in args.peers:
        args.peers += ["tight", "loose", "throttled", "unneeded"]
    if args.quick:
        args.results = args.results or _ROOT.parent / "build" / "quick-results"
    else:
        args.results = args.results or _ROOT / "results"
        args.page = args.page or _ROOT.parent / "docs" / "performance.md"
    if args.page and not (args.page.is_file() and markdown.has_markers(args.page)):
        parser.error(f"{args.page} must hold the lines {' and '.join(markdown.markers())}")
    if args.page and not find_spec("matplotlib"):
        parser.error("the plot needs matplotlib: pip install -e '.[benchmarks]'")
    return args


def _run(args):
    deadline, hardware = time.monotonic() + 60 * args.minutes, machine.describe()
    plains, sound = {}, True

    def measure(name, side_name):
        nonlocal sound
        trial, began = _trial(args, name, side_name), time.monotonic()
        function = floor.measure if side_name == "floor" else side.measure
        result = perform(function, trial, deadline - began)
        plain = plains.setdefault(name, result)
        record = {**result, "trial": _identity(trial), "machine": hardware}
        if "failure" not in result and "failure" not in plain:
            record["over_plain"] = result["seconds"] / plain["seconds"]
            record["same_gradient"] = side_name == "floor" or side.same_gradient(result, plain)
        _path(args, name, side_name).write_text(json.dumps(record, indent=1) + "\n")
        sound &= not result.get("error")
        summary = result.get("failure") or f"{result['seconds']:.2f} s a step"
        if "peak_bytes" in result:
            summary += f", {format_size(result['peak_bytes'])}"
        print(f"{name} {side_name}: {summary} ({time.monotonic() - began:.0f} s)", flush=True)

    wanted = [
        (name, side_name)
        for name in args.workloads
        for side_name in (["plain", "unneeded"] if name == SMALL_OPS else SIDES)
        if side_name in args.peers and (args.again or _is_due(args, name, side_name, hardware))
    ]
    for name, side_name in sorted(wanted, key=lambda pair: pair[1] in _SLOW):
        if name not in plains:  # a ratio is only worth something against the same run's plain
            measure(name, "plain")
        if side_name != "plain":
            measure(name, side_name)
    return sound


def _trial(args, name, side_name):
    workload, size = WORKLOADS[name], "quick" if args.quick else "standard"
    steps = _SMALL_STEPS if name == SMALL_OPS and not args.quick else 2
    trial = Trial(name, workload.shapes[size], steps=steps, spill_dir=args.spill_dir)
    if side_name in PEERS:
        return replace(trial, peer=side_name)
    if side_name == "floor":
        return trial
    if side_name == "unneeded":
        return replace(trial, budget=_UNNEEDED, settling=_UNTIL_ASIDE)
    tight, loose = workload.budgets_mib[size]
    return replace(
        trial,
        budget=(loose if side_name == "loose" else tight) * MIB,
        new_size=side_name == "tight",
        disk_rate=_DISK_RATE if side_name == "throttled" else None,
    )


def _identity(trial):
    fields = {**asdict(trial), "shape": list(trial.shape)}
    del fields["spill_dir"]
    return fields


def _path(args, name, side_name):
    return args.results / f"{name}.{side_name}.json"


def _saved(args, name, side_name):
    """The side's record, unless it was made at another size or budget."""
    path = _path(args, name, side_name)
    if not path.exists():
        return None
    record = json.loads(path.read_text())
    return record if record["trial"] == _identity(_trial(args, name, side_name)) else None


def _is_due(args, name, side_name, hardware):
    record = _saved(args, name, side_name)
    if record is None or record["machine"] != hardware or record.get("error"):
        return True
    return "not installed" in record.get("failure", "") and bool(find_spec(side_name))


if __name__ == "__main__":
    sys.exit(main())
