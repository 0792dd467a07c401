"""Imitates small GPUs on a large one, beside PyTorch's own remedies, in a Markdown table."""

import argparse
import sys
import time
from dataclasses import replace

import torch

from fullres.sizes import GIB, MIB, format_size

from . import machine, markdown, side
from .peers import CARD_PEERS
from .trial import OutOfTime, Trial, perform
from .workloads import LARGE, spelled

CARDS_GB = (4, 6, 8, 11)
CONTEXT_GB = 0.6
_SETTLING = 4  # steps, in which fullres pins memory and tries how much to tile


def main(argv=None):
    args = _parse(argv)
    deadline = time.monotonic() + 60 * args.minutes
    trials = [
        Trial(
            name,
            LARGE[name].shapes["quick" if args.quick else "card"],
            device=args.device,
            steps=2 if args.quick else 4,
            spill_dir=args.spill_dir,
        )
        for name in args.workloads
    ]
    device = perform(machine.probe_device, trials[0], 60 * args.minutes)
    if "failure" in device:
        sys.exit(f"Cannot use {args.device}: {device['failure']}.")
    print(f"{device['name']}. {machine.describe()}.")
    if args.quick or args.device == "cpu":
        print("This is a test of the benchmark. Its figures say nothing about a card.")
    peak = "peak resident" if args.device == "cpu" else "peak reserved"
    titles = "side", "limit", peak, "RAM", "step", "over plain", "first step", "new size"
    titles += "moved per step", "verdict"
    sides = [("plain", None), *[("plain", card) for card in args.cards]]
    sides += [(peer, None) for peer in args.peers]
    sides_left, sound = len(trials) * len(sides), True
    for trial in trials:
        print(f"\n### {LARGE[trial.workload].title}, {spelled(trial.shape)}\n")
        print(markdown.header(*titles), flush=True)
        plain = None
        for peer, card in sides:
            limit = card and _limit(card, trial.workload, args.quick)
            if limit and limit > device["free_bytes"]:
                result = {"failure": f"only {format_size(device['free_bytes'])} is free"}
            else:
                # Up to three shares of the time left: one slow side must not take it all.
                seconds = (deadline - time.monotonic()) * min(1, 3 / sides_left)
                settling = _SETTLING if card and not args.quick else 0
                result = _measure(
                    replace(trial, peer=peer, budget=limit, settling=settling, new_size=bool(card)),
                    seconds,
                )
            sides_left -= 1
            plain = plain or result
            sound &= not result.get("error") and not _faults(result, plain, limit)
            name = CARD_PEERS[peer].title if peer in CARD_PEERS else "plain"
            name = f"fullres, {card:g} GB card" if card else name
            print(markdown.row(name, *_cells(limit, result, plain)), flush=True)
    return 0 if sound else 1


def _parse(argv):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cards", description=__doc__)
    parser.add_argument("--device", default="cuda:0", help="cuda:N, or cpu with --quick")
    parser.add_argument("--workloads", nargs="+", choices=LARGE, default=list(LARGE))
    parser.add_argument("--cards", nargs="+", type=float, default=CARDS_GB, metavar="GB")
    parser.add_argument("--peers", nargs="*", choices=CARD_PEERS, default=list(CARD_PEERS))
    parser.add_argument("--quick", action="store_true", help="tiny sizes and limits, as a test")
    parser.add_argument("--minutes", type=float, default=7.5, help="default: %(default)s")
    parser.add_argument("--spill-dir", metavar="FOLDER")
    args = parser.parse_args(argv)
    args.device = "cuda:0" if args.device == "cuda" else args.device
    if args.device == "cpu" and not args.quick:
        parser.error("on a CPU, add --quick or run benchmarks.compare")
    if args.device != "cpu" and not torch.cuda.device_count():
        parser.error("PyTorch sees no GPU; --device cpu --quick tests the benchmark without one")
    if min(args.cards) <= CONTEXT_GB:
        parser.error(f"a card needs more than the {CONTEXT_GB} GB of its CUDA context")
    return args


def _limit(card, workload, quick):
    usable = card - CONTEXT_GB
    if quick:  # the smallest card becomes the tight budget, and the others keep their proportion
        tight, _ = LARGE[workload].budgets_mib["quick"]
        return round(tight * MIB * usable / (CARDS_GB[0] - CONTEXT_GB))
    return round(usable * GIB)


def _measure(trial, seconds):
    try:
        return perform(side.measure, trial, seconds)
    except OutOfTime:
        return {"failure": f"did not finish in {max(seconds, 0):.0f} s", "error": True}


def _faults(result, plain, limit):
    if "failure" in result or limit is None:
        return []
    faults = ["OVER THE LIMIT"] if result["peak_bytes"] > limit else []
    if "failure" not in plain and not side.same_gradient(result, plain):
        faults.append("GRADIENT DIFFERS")
    return faults


def _cells(limit, result, plain):
    allowed = format_size(limit) if limit else ""
    if "failure" in result:
        return [allowed, *[""] * 7, result["failure"]]
    seconds, comparable = result["seconds"], "failure" not in plain
    figures = [allowed, *[format_size(result[key]) for key in ("peak_bytes", "host_bytes")]]
    figures.append(f"{seconds:.3f} s")
    figures.append(f"{seconds / plain['seconds']:.2f}" if comparable else "")
    if limit is None:
        return [*figures, *[""] * 4]
    verdict = ", ".join(_faults(result, plain, limit)) or "within the limit"
    figures += [f"{result[key] / seconds:.2f}" for key in ("first_seconds", "new_size_seconds")]
    return [*figures, format_size(result["moved_bytes"]), verdict]


if __name__ == "__main__":
    sys.exit(main())
