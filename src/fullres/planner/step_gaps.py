"""The gaps in which a traced step's storages are idle, and how each could be recomputed."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from typing import NamedTuple

from ..devices.tuning import TUNING
from .step_trace import StepOp, TracedStorage

# The host's time in launches, with all that goes with each of these.
PER_OP, PER_SWAP, PER_REPLAY = 2, 10, 2.5
LONGEST_SEGMENT = 40  # storages that come back together, which bounds a recursion
MOST_DROPS = 3  # of one storage


class Recomputation(NamedTuple):
    replays: frozenset[int]  # the positions of its ops
    sources: list[TracedStorage]
    seconds: float
    transient: int  # the bytes of its temporaries and workspace


@dataclass(slots=True, eq=False)
class Gap:
    """The storage is used at `last`, and then not before `next`."""

    storage: TracedStorage
    last: int
    next: int
    is_final: bool  # Then `next` is the position after its death.
    recipe: Recomputation | None = None
    leaves: int | None = None  # It is out of memory from here to the position before `returns`.
    returns: int = 0
    is_dropped: bool = False
    d2h_end: float | None = None  # the time at which an early D2H copy ends

    @property
    def transient(self) -> int:
        return self.recipe.transient if self.recipe else 0

    @property
    def ready(self) -> int:
        """The position from which the storage has the values that it keeps through the gap."""
        writes = self.storage.writes
        return writes[bisect_right(writes, self.last) - 1] + 1


def recipe_of(gap: Gap, ops: list[StepOp]) -> Recomputation | None:
    """Return the ops that compute the storage again, from what exists at its next use."""
    replays, sources = [gap.ready - 1], dict[TracedStorage, None]()
    for position in replays:
        if not ops[position].is_replayable or len(replays) > TUNING.longest_recipe:
            return None
        for operand in ops[position].reads:
            writes = operand.writes
            # A dropout is replayed from its own mask.
            place = bisect_left(writes, position + (operand.born == position))
            maker = writes[place - 1] if place else -1
            is_unchanged = place == len(writes) or writes[place] >= gap.next
            can_replay = maker >= 0 and operand.can_drop and ops[maker].is_replayable
            is_cheap = can_replay and not ops[maker].is_product
            lasts = operand.died >= gap.next or (operand.died > gap.last and not is_cheap)
            if is_unchanged and lasts:
                sources[operand] = None
            elif can_replay:
                replays += [maker] * (maker not in replays)
            else:
                return None
    *earlier, final = [ops[position] for position in sorted(replays)]
    made = sorted([op.made for op in earlier if op.made])
    made = made if final.made else made[:-1]  # An op in place turns a temporary into the result.
    transient = max([op.workspace for op in (*earlier, final)]) + sum(made[-1:])
    seconds = sum([op.seconds for op in earlier], final.seconds)
    return Recomputation(frozenset(replays), [*sources], seconds, transient)
