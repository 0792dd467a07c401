"""One training step as plain data: its ops, and when each large storage is used. Needs no torch.

A position is the number of an op in the step. Views have none.
"""

from dataclasses import dataclass, field
from sys import maxsize


@dataclass(slots=True, eq=False)
class TracedStorage:
    nbytes: int
    born: int  # -1 if it is older than the step
    result: int = 0  # its place among the results of that op
    died: int = maxsize  # the last position at which it is alive
    uses: list[int] = field(default_factory=list)  # with its birth
    writes: list[int] = field(default_factory=list)  # those of them that give it new values
    can_move: bool = True
    can_drop: bool = True  # whether its values may be computed again


@dataclass(slots=True)
class StepOp:
    seconds: float  # of its kernels
    growth: int  # the bytes that are alive when it returns, less those at the start of the step
    reads: list[TracedStorage]
    made: int = 0  # the bytes of its results
    workspace: int = 0
    is_replayable: bool = False
    is_product: bool = False  # a convolution or a matrix product


@dataclass(slots=True, eq=False)
class StepTrace:
    ops: list[StepOp] = field(default_factory=list)
    storages: list[TracedStorage] = field(default_factory=list)

    @property
    def peak(self) -> int:
        return max([op.growth for op in self.ops], default=0)

    @property
    def kernel_seconds(self) -> float:
        return sum([op.seconds for op in self.ops])
