"""`fullres demo [IMAGE]`."""

import argparse
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from ...errors import UsageError
from ...launch.torch_install import require_torch
from ...memory.tiers.spill_dir import SpillDir
from ...sizes import MIB, Size, parse_size
from .job import Crash, DemoJob, perform
from .render import compare

_BUDGET_MIB = 384


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "image", nargs="?", metavar="IMAGE", help="used at its own size (default: a generated one)"
    )
    parser.add_argument(
        "--budget", metavar="SIZE", help=f"default: {_BUDGET_MIB}MiB, or more for a huge image"
    )
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    parser.add_argument("--spill-dir", metavar="FOLDER", help="default: your cache folder")
    parser.add_argument("--steps", type=int, default=3, metavar="N", help="default: %(default)s")


def main(args: argparse.Namespace) -> int:
    if args.steps < 1:
        raise UsageError(f"--steps must be at least 1, not {args.steps}.")
    if args.budget is not None:
        parse_size(args.budget, "budget")
    spill = SpillDir(args.spill_dir, Size())
    with tempfile.TemporaryDirectory(prefix="fullres-demo-", dir=spill.path) as folder:
        pixels = Path(folder, "pixels.npy")
        height, width = _save_pixels(args.image, pixels)
        # The image counts against the budget, and loading it takes two copies.
        limit = args.budget or f"{max(_BUDGET_MIB, 128 + 2 * pixels.stat().st_size // MIB)}MiB"
        job = DemoJob(pixels, args.steps, args.device, limit, args.spill_dir)
        print(f"Training a small U-Net to sharpen a {width} x {height} image.")

        # This run goes first, as it is the one that can find the device or the budget unusable.
        print(f"\nfullres, with a budget of {limit}", flush=True)
        budgeted = perform(job)
        if isinstance(budgeted, Crash):
            if budgeted.is_bad_input:
                raise UsageError(budgeted.reason)
            require_torch()  # which this process has had no need of so far
            print(f"fullres demo: the budgeted run failed: {budgeted.reason}.", file=sys.stderr)
            return 1
        print("\nplain PyTorch", flush=True)
        plain = perform(replace(job, budget=None))
    if isinstance(plain, Crash):
        print(f"  {plain.reason}")
    text, kept_promises = compare(plain, budgeted)
    print(f"\n{text}")
    return 0 if kept_promises else 1


def _save_pixels(image: str | None, destination: Path) -> tuple[int, int]:
    """Return the height and the width. The pixels themselves need not outlive this."""
    # Imported here, so that the help and the other subcommands do not wait for them.
    import numpy as np

    from .image import generate, read

    pixels = generate() if image is None else read(image)
    try:
        np.save(destination, pixels)
    except OSError as error:
        raise UsageError(f"Cannot write {destination}: {error.strerror or error}.") from None
    return pixels.shape[0], pixels.shape[1]
