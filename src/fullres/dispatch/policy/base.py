"""What the dispatcher asks of a policy that chooses between untiled tensors and tiles."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from ...devices.base import Backend
from ..calls.meta import Prediction
from ..calls.op_info import OpCall
from ..storage.materialize import Materializer
from ..storage.record import StorageRecord

NOT_RUN = object()  # stands for the result of a call that the policy has declined


class Policy(ABC):
    """Runs the calls that suit untiled tensors, and says which of the others suit tiles."""

    def __init__(self, backend: Backend, materializer: Materializer, large: int) -> None:
        self.backend, self.device, self.materializer = backend, backend.device, materializer
        self.storages, self.pool = materializer.storages, materializer.pool
        self.large = large  # the size from which a rule's results stay lazy
        self.under_pressure = False  # whether memory has run short
        self.before_pressure: Callable[[], None] | None = None  # It is called once.

    @abstractmethod
    def try_eagerly(self, call: OpCall, backward_pass: int) -> Any:
        """Run the op's own kernel and return its result, or else return `NOT_RUN`."""

    @abstractmethod
    def prefers_tiles(self, call: OpCall, prediction: Prediction) -> bool:
        """Return whether a declined call on the budget's device should go through its rule."""

    def end_backward(self, backward_pass: int) -> None:  # noqa: B027
        """Adapt the policy to a backward pass that has just ended."""

    @property
    def replayed_bytes(self) -> int:
        """The bytes of untiled tensors that were dropped and computed again."""
        return 0

    def resize(self, large: int) -> None:
        """Follow a change of the pool's limit."""
        self.large = large

    def release_segments(self, limit: int) -> list[StorageRecord]:
        """Evict the storages that keep the allocator from freeing memory, and return them."""
        return []

    def close(self) -> None:  # noqa: B027
        """Let go of the events that belong to this budget."""

    def enter_pressure(self) -> None:
        """Chain the program's streams from now on, since work may move from one to another."""
        if not self.under_pressure:
            prepare, self.before_pressure = self.before_pressure, None
            if prepare is not None:
                prepare()
            self.backend.probe.reuse_freed_memory()
            self.backend.leave_stream()  # the ops so far were not chained, whatever came before
        self.under_pressure = True
        self.backend.follow_stream()

    def leave_pressure(self) -> None:
        self.under_pressure = False
        self.backend.leave_stream()
