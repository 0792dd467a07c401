"""`fullres verify`: the first step of a program, without fullres and in tiles."""

import argparse
from itertools import count
from typing import TYPE_CHECKING

from ...errors import UsageError
from ...launch import options
from ...launch.torch_install import require_torch
from ...sizes import parse_size
from .. import estimate
from ..dry_run import parent
from ..output import print_result

if TYPE_CHECKING:
    from .record import Observed

_STATUS = {"same": 0, "different": 1, "inconclusive": 3}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--seed", type=int, default=0, help="for a program that sets none itself (default: 0)"
    )
    options.add_arguments(
        parser,
        budget="for the run in tiles: a small one tests spilling too (default: what is free)",
        tile="the size of the tiles (default: a small part of the largest activation)",
    )
    parent.add_arguments(parser)


def main(args: argparse.Namespace) -> int:
    dry_runs, settings = parent.DryRuns(args), options.checked(args)
    if not 0 <= args.seed < 1 << 32:
        raise UsageError(f"The seed must be from 0 to {(1 << 32) - 1}, not {args.seed}.")
    size = None if args.tile is None else parse_size(args.tile, "tile", relative=False).nbytes
    require_torch()
    import torch

    from ...api import budget
    from .runs import PLAIN, FailedInFloat64, Way, too_large, verification

    budget(**settings)  # refuses a bad device now, and not after two runs
    numbers = count()

    def run(float64: bool, way: Way = "without fullres", tile: int | None = None) -> "Observed":
        number = next(numbers)
        file = folder / f"observed-{number}"
        try:
            dry_runs.run(
                f"running the first step {way}{'' if float64 else ', in its own types'}",
                f"{__package__}.child:observe",
                seed=args.seed,
                float64=float64,
                perturbed=way == "again",
                options=None if way in PLAIN else settings | {"tile": tile},
                file=str(file),
            )
        except parent.ProgramFailed as failure:
            facts = failure.facts
            if way not in PLAIN:
                failure.args = (f"Only the run {way} failed. {failure}",)
            elif facts.get("out_of_memory"):
                raise too_large() from None
            elif not number and "said" in facts:
                raise FailedInFloat64(facts["said"]) from None
            raise
        observed: Observed = torch.load(file, weights_only=True)
        if way == "without fullres" and dry_runs.framework == "tensorflow" and size is None:
            observed["largest_bytes"], observed["total_bytes"] = _sizes(dry_runs)
        return observed

    with dry_runs.scratch() as folder:
        result = verification(run, size)
    print_result(result, args.json)
    return _STATUS[result.verdict]


def _sizes(dry_runs: parent.DryRuns) -> tuple[int, int]:
    """Return the bytes of the largest result and of all, which TensorFlow's own run hides."""
    try:
        entry = f"{estimate.__name__}.child:from_shapes"
        found = dry_runs.run("following the first step by its shapes", entry, wants_card=False)
    except (
        parent.ProgramFailed
    ) as failure:  # It may need real values, but has seen the first layers.
        found = failure.facts
    return found.get("largest", 0), found.get("touched", 0) // 2
