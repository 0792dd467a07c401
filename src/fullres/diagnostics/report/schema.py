"""The report's fields, which are also its JSON format.

Every later release must open format 1 whole: add fields with defaults, and change or remove none.
"""

from dataclasses import dataclass, field

FORMAT = 1


@dataclass(frozen=True)
class UntiledOp:
    """A large op that ran untiled while memory was short."""

    op: str
    where: str
    calls: int
    largest_bytes: int
    code: str = ""


@dataclass(frozen=True)
class TiledOp:
    """An op that ran in tiles, at one line of the user's code."""

    op: str
    where: str
    calls: int
    largest_bytes: int
    seconds: float
    recomputed_bytes: int
    spilled_bytes: int
    code: str = ""


@dataclass(frozen=True)
class MemorySample:
    """The highest readings from `seconds` until the next sample."""

    seconds: float
    used_bytes: int
    plain_bytes: int
    spilled_bytes: int


@dataclass(frozen=True)
class Times:
    """Seconds by activity. The rest of the run went to untiled ops and the program itself."""

    computing: float = 0.0
    recomputing: float = 0.0
    planning: float = 0.0
    waiting: float = 0.0
    transferring: float = 0.0
    """This is an estimate. It overlaps the others, and `waiting` is the part that cost time."""


@dataclass(frozen=True)
class LargerBudget:
    """A budget in which the run should do without spilling, recomputing or tiling."""

    budget_bytes: int
    avoids: str
    """It is "spilling", "tiling" or "recomputing"."""
    saves_seconds: float


@dataclass(frozen=True)
class LargestInput:
    """The largest tensor that a network was given, and the line that gave it."""

    shape: tuple[int, ...]
    dtype: str
    size_bytes: int
    where: str


@dataclass(frozen=True)
class ReportedWarning:
    """A warning that the run gave about the user's code."""

    kind: str
    where: str
    message: str
    code: str = ""


@dataclass(frozen=True, repr=False)
class ReportFields:
    """The data of a `Report`, without the methods that format and save it."""

    device: str
    budget_bytes: int
    peak_bytes: int
    """The most memory in use, as the operating system or the CUDA allocator counts it."""
    spilled_bytes: int
    """The bytes that were moved out of the device's memory, summed over the run."""
    fetched_bytes: int
    """The bytes that were moved back."""
    seconds: float
    ops_tiled: dict[str, int]
    """The number of calls of each op that ran in tiles."""
    ops_whole: tuple[UntiledOp, ...]
    """The large ops that were not split, with the largest first."""
    plain_peak_bytes: int = 0
    """The tensors that plain PyTorch would have held at once, without kernel workspaces."""
    backward_passes: int = 0
    tile_bytes: int | None = None
    """The size of the tiles if it was forced, and otherwise None."""
    times: Times = field(default_factory=Times)
    lines: tuple[TiledOp, ...] = ()
    """The tiled ops by line of code, with the slowest first."""
    larger_budgets: tuple[LargerBudget, ...] = ()
    largest_input: LargestInput | None = None
    warnings: tuple[ReportedWarning, ...] = ()
    failure: str | None = None
    """The error that ended the run, if one did."""
    program: str | None = None
    torch_version: str | None = None
    timeline: tuple[MemorySample, ...] = ()
    # The fields below are None in a report of version 0.1.0. One tensor can count in several.
    kept_bytes: int | None = None
    """The activations that were still in memory when their backward pass began, over all steps."""
    swapped_bytes: int | None = None
    """The bytes that were written to host memory or to disk, over all steps."""
    recomputed_bytes: int | None = None
    """The results that were dropped and computed again, over all steps."""
    tiled_bytes: int | None = None
    """The results that were computed in tiles, over all steps."""
    bottleneck: str | None = None
    """What was busy for longest: "host", "kernels", "bus" or "disk". None if everything fitted."""
    peak_host_bytes: int | None = None
    """The most host memory that was set aside for tensors from a GPU."""
    peak_disk_bytes: int | None = None
    """The largest size of the spill file."""
    step_seconds: float | None = None
    """The time of a typical late step that was short of memory, if two in a row were."""
    slowdown: float | None = None
    """About how many times as long that step took as it would with enough memory."""
