"""Makes the runs of a verification, in this process or in others."""

from typing import Literal, Protocol

from ...errors import FullresError, UsageError
from ...sizes import MIB
from .budgeted import BudgetWork
from .compare import judge
from .record import Observed
from .result import Verification

Way = Literal["without fullres", "again", "in tiles", "with swapping"]
PLAIN = "without fullres", "again"


class Runner(Protocol):
    def __call__(
        self, float64: bool, way: Way = "without fullres", tile: int | None = None
    ) -> Observed: ...


class FailedInFloat64(Exception):
    """The step may still run in its own types."""


def too_large() -> FullresError:
    return UsageError(
        "The plain step ran out of memory, and in float64 it takes twice the usual. Verify with a "
        "smaller input or batch: the tiles shrink with it."
    )


def verification(run: Runner, tile: int | None) -> Verification:
    notes, float64 = [], True
    try:
        plain = run(float64)
    except FailedInFloat64 as failure:
        notes.append(
            f"The step fails in float64 ({failure}), so it ran in its own types. There, rounding "
            "can hide a small error."
        )
        float64 = False
    if not float64:
        plain = run(float64)
    if not plain["tensors"]["gradients"]:
        raise UsageError("The step made no gradients, so there is nothing to compare.")
    if float64 and any(g.itemsize < 8 for g in plain["tensors"]["gradients"].values()):
        notes.append("The step chooses its own types. There, rounding can hide a small error.")
    again = run(float64, "again")
    tile = tile or _tile_for(plain)
    tiled = run(float64, "in tiles", tile)
    swapped = run(float64, "with swapping") if BudgetWork(*tiled["strategies"]).on_gpu else None
    return judge(plain, again, tiled, swapped, tile, notes)


def _tile_for(plain: Observed) -> int:
    """Return a size that cuts the largest activation many times, but not into endless work."""
    wanted = max(plain["largest_bytes"] // 32, plain["total_bytes"] // 2048, 64)
    return min(1 << wanted.bit_length() - 1, 8 * MIB)
