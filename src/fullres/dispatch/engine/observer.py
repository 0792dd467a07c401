"""The one interface through which diagnostics watch the engine."""

from typing import Protocol

from ...ir.node import SourceLocation
from ..calls.op_info import OpCall
from ..execute.lazy import Built


class Observer(Protocol):
    """Is told what the engine does, and never changes a result or a decision."""

    # The phase that the observer last saw, or None if it wants to see every op. The engine reads
    # this attribute to skip `before_op` for small ops, which are most of a step's ops.
    in_backward: bool | None

    def locate(self, op: str) -> SourceLocation:
        """Return the user's line behind the running op. This walks the Python stack."""

    def before_op(self, call: OpCall) -> None:
        """See a convolution, an op on a large tensor, or the first op of another phase."""

    def deferred(self, built: Built) -> None:
        """See an op that went through its tiling rule, before any of its nodes is computed."""

    def ran_untiled(self, op: str, nbytes: int) -> None:
        """See a large op that had to run on untiled tensors while memory was short."""

    def memory_changed(self) -> None:
        """Note that tensors have been made, so that the use of memory may have a new peak."""

    def backward_ended(self) -> None:
        """See the end of a backward pass."""

    def passed_unseen(self) -> None:
        """Count a step that has run while the engine stood aside."""

    def close(self) -> None:
        """See the end of the budget, while the engine's state can still be read."""


class Unobserved:
    """The observer of an engine that reports nothing."""

    in_backward: bool | None = False

    def __init__(self, engine: object) -> None:
        pass

    def locate(self, op: str) -> SourceLocation:
        return SourceLocation(op, "", 0)

    def before_op(self, *events: object) -> None:
        """Ignore what happens."""

    deferred = ran_untiled = memory_changed = backward_ended = passed_unseen = close = before_op
