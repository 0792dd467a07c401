"""The facts of one step, from which all else is worked out. Needs no torch."""

from dataclasses import dataclass
from typing import Any, Literal

from .step import DryOp, DryStorage

Method = Literal["shapes", "real step"]


@dataclass(frozen=True)
class Split:
    """Tensor memory by what it is for. Inputs and temporaries count as activations."""

    weights_bytes: int
    gradients_bytes: int
    optimizer_bytes: int
    activations_bytes: int


@dataclass(frozen=True)
class Line:
    """A line of the user's code, and what it made that is alive at the peak."""

    where: str
    code: str
    inside: str | None
    """It names a library's line, a TensorFlow layer or "the backward pass", if that made them."""
    held_bytes: int
    tensors: int


@dataclass(frozen=True)
class Profile:
    method: Method
    on_card: bool
    at_peak: Split
    at_most: Split
    lines: tuple[Line, ...]
    with_workspaces: int  # the peak, if each op also takes the most that a CPU's kernel might
    unspillable: int  # small tensors, and on a CPU those that no op made
    largest_weight: int
    unsplit: int  # the most that one op needs at once
    unsplit_op: str
    stored: int  # of the peak, what a budget would keep and not recompute
    flops: int
    touched: int  # bytes that all ops read and write
    notes: tuple[str, ...]
    ops: tuple[DryOp, ...]  # of the forward and the backward pass
    storages: tuple[DryStorage, ...]  # the large ones that those use

    @property
    def peak(self) -> int:
        return sum(vars(self.at_peak).values())

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Profile":
        nested: dict[str, Any] = {name: Split(**fields[name]) for name in ("at_peak", "at_most")}
        nested["lines"] = tuple(Line(**line) for line in fields["lines"])
        nested["notes"] = tuple(fields["notes"])
        nested["ops"] = tuple(DryOp(*op) for op in fields["ops"])
        nested["storages"] = tuple(DryStorage(*storage) for storage in fields["storages"])
        return cls(**fields | nested)
