"""The budget of a run that is compared with the plain one: it forces tiles, or swaps and replay.

On a GPU, a real run mostly swaps untiled tensors out, or drops them and computes them again. The
small step of a verification would never run short of memory, so its tensors are evicted anyway.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import cycle
from typing import Any, NamedTuple

from ...api import budget
from ...dispatch.calls.op_info import OpCall
from ...dispatch.policy.gpu import GpuPolicy
from ...dispatch.pytorch import torch_private
from ...dispatch.session import Session
from ..dry_run.op_observer import observing, run

_OPS_APART = 11  # This is a prime, so that evictions fall at other places in each repeated block.


class BudgetWork(NamedTuple):
    """What a budget did to a step."""

    ops_tiled: dict[str, int]
    swapped_bytes: int
    recomputed_bytes: int
    on_gpu: bool


class Budgeted:
    """Forces tiles if the `options` of the budget name their size, and evictions otherwise."""

    def __init__(self, **options: Any) -> None:
        self._run, self._evicts = budget(**options), options["tile"] is None
        self._ops, self._in_backward = 0, False

    @contextmanager
    def active(self) -> Iterator["Budgeted"]:
        with ExitStack() as exits:
            exits.enter_context(self._run)
            if self._evicts:
                exits.enter_context(observing(self._after_evicting))
            yield self

    def work(self) -> BudgetWork:
        """Return what has been done so far. The budget must still be active."""
        report, engine = self._run.report(), Session.current.engine if Session.current else None
        on_gpu = engine is not None and engine.backend.is_asynchronous
        swapped, recomputed = report.swapped_bytes or 0, report.recomputed_bytes or 0
        return BudgetWork(report.ops_tiled, swapped, recomputed, on_gpu)

    def _after_evicting(self, call: OpCall) -> Any:
        in_backward = torch_private.backward_pass() >= 0
        turns, self._in_backward = in_backward and not self._in_backward, in_backward
        self._ops += 1
        session = Session.current
        if (turns or not self._ops % _OPS_APART) and session and session.idle_engine():
            _evict(session, with_weights=turns)
        return run(call)


def _evict(session: Session, with_weights: bool) -> None:
    with session.working("verify") as engine:
        if isinstance(engine.policy, GpuPolicy):
            storages, evictor = engine.storages, engine.policy.evictor
            engine.policy.enter_pressure()
            evictor.collect()
            weights = storages.state.values() if with_weights else ()
            # The cheapest strategy for a small tensor is nearly always to drop it.
            strategies = cycle([evictor.evict_now, evictor.swap_out])
            for record in [*storages.activations.values(), *weights]:
                if storages.can_move(record) and evictor.is_swappable(record):
                    next(strategies)(record)
