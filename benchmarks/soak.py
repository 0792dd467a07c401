"""Trains for many spilling steps, each at a new size, and checks that nothing creeps up."""

import argparse
import gc
import random
import statistics
import sys
import threading
import time

import psutil
import torch
from torch import nn

import fullres
from fullres.dispatch.calls import meta
from fullres.sizes import MIB

from . import machine, markdown
from .networks import CLASSES, UNet

PARTS = 5
WARM_UP = 200  # steps that are not counted, while the caches of kernels fill
# What each reading may gain from the first part to the last: a factor, and a constant.
ALLOWED = {
    "resident MiB": (1.0, 16),
    "spill file MiB": (1.25, 0),
    "open files": (1.0, 0),
    "threads": (1.0, 0),
    "Python objects": (1.005, 0),
    "CPU ms per step": (1.25, 0),
}


def sizes(count):
    """All different and in random order, so that every part has the same mix."""
    sides = range(96, 640, 2)
    every = [(h, w) for h in sides for w in sides if 70_000 <= h * w <= 90_000]
    if count > len(every):
        sys.exit(f"There are only {len(every)} different sizes. Ask for fewer steps.")
    return random.Random(0).sample(every, count)


def train(run, shapes):
    """One row of readings per part, and the count of steps that spilled."""
    model = UNet(2, 3, (8, 16))
    optimizer, process = torch.optim.Adam(model.parameters()), psutil.Process()

    def step(shape):
        optimizer.zero_grad()
        scores = model(torch.rand(1, 3, *shape))
        nn.functional.cross_entropy(scores, torch.randint(CLASSES, (1, *shape))).backward()
        optimizer.step()

    for shape in shapes[:WARM_UP]:
        step(shape)
    engine = run._session.engine
    rows, spilling, spilled = [], 0, engine.pool.spilled
    for part in range(PARTS):
        seconds, resident = [], []
        for shape in shapes[WARM_UP + part :: PARTS]:
            began = time.process_time()
            step(shape)
            seconds.append(time.process_time() - began)
            resident.append(process.memory_info().rss)
            spilling, spilled = spilling + (engine.pool.spilled > spilled), engine.pool.spilled
        # These empty themselves when they are full, which would look like a leak or hide one.
        lines = engine.observer.locate.__self__
        for cache in (meta._cache, lines._newer, lines._older):
            cache.clear()
        gc.collect()
        rows.append(
            [
                max(resident) / MIB,
                engine.backend.disk.extents.size / MIB,
                process.num_handles() if sys.platform == "win32" else process.num_fds(),
                threading.active_count(),
                len(gc.get_objects()),
                1000 * statistics.median(seconds),
            ]
        )
        print(f"part {part + 1} of {PARTS}:", *map(round, rows[-1]), file=sys.stderr, flush=True)
    return rows, spilling


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--budget", default="72MiB")
    args = parser.parse_args()
    if args.steps < PARTS:
        parser.error(f"--steps must be {PARTS} or more")
    torch.manual_seed(0)
    with fullres.budget(args.budget, device="cpu") as run:
        rows, spilling = train(run, sizes(WARM_UP + args.steps))
    print(f"{spilling} of {args.steps} steps spilled, on {machine.describe()}.\n")
    print(markdown.header("", *[f"part {part + 1}" for part in range(PARTS)], "flat"))
    holds = spilling == args.steps
    for (name, (factor, constant)), readings in zip(ALLOWED.items(), zip(*rows)):
        flat = readings[-1] <= readings[0] * factor + constant
        print(markdown.row(name, *[f"{x:.0f}" for x in readings], "yes" if flat else "**no**"))
        holds = holds and flat
    print(f"\n{run.report()}")
    return int(not holds)


if __name__ == "__main__":
    sys.exit(main())
