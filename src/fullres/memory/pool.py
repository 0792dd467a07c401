"""Accounts for the device's memory, and decides when blocks and the user's tensors spill."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from ..sizes import GIB, MIB
from .arena import Arena
from .blocks import AWAITED, IDLE, Block, Blocks
from .oom import is_oom
from .probe import MemoryProbe
from .tiers.base import BackingStore

_READINGS_APART = 64
_SHARES_TO_FREE = 32, 16, 8, 4, 1  # of the limit, after each OOM
_MOST_COMPACTIONS = 4
_MOST_ATTEMPTS = _MOST_COMPACTIONS + len(_SHARES_TO_FREE)
T = TypeVar("T")


class Lockable(Protocol):
    busy: int
    nbytes: int


class locked:
    """Keeps these storages from being evicted meanwhile."""

    __slots__ = ("storages",)

    def __init__(self, storages: Sequence[Lockable]) -> None:
        self.storages = storages

    def __enter__(self) -> None:
        for storage in self.storages:
            storage.busy += 1

    def __exit__(self, *error: object) -> None:
        for storage in self.storages:
            storage.busy -= 1


class UserTensors(Protocol):
    """The user's resident tensors, which share the device with the blocks."""

    @property
    def nbytes(self) -> int: ...

    @property
    def state_bytes(self) -> int:
        """The bytes of those that are not activations."""

    def evict(self, unused_since: int | None, state_above: int) -> bool:
        """Spill one tensor, and return whether there was one.

        That is an activation, or else a weight or optimiser state if those hold more than
        `state_above` bytes. Given a time, spare the weights and whatever was used since then.
        """


class MemoryPool(Blocks):
    """Keeps the memory probe's reading under the limit.

    The accounts (blocks, the user's tensors and `other`) say what is alive and decide what spills.
    The probe has the last word: when it reads too high the allocator is trimmed, and what then
    remains unexplained becomes `other`.
    """

    def __init__(
        self,
        limit: int,
        device: torch.device,
        probe: MemoryProbe,
        backing_store: BackingStore,
        user_tensors: UserTensors,
    ) -> None:
        has_arena = not probe.is_capped and sys.platform == "linux"
        super().__init__(device, backing_store, Arena(min(limit, GIB)) if has_arena else None)
        self.user_tensors = user_tensors
        self.restart(limit, probe)

    def restart(self, limit: int, probe: MemoryProbe) -> None:
        """Begin a budget. The blocks stay, and all that was counted or learnt starts afresh."""
        self.probe, self.untracked = probe, 0
        self.spilled, self.fetched, self.waited = 0, 0, 0.0
        self.spilled_by.clear()
        # Given an OOM's message and the op's operands, this tries to clear one range for it.
        self.defragment: Callable[[str, Sequence[object]], bool] = lambda *request: False
        self.on_oom: Callable[[], None] = lambda: None
        self.before_eviction: Callable[[], None] = lambda: None
        # Whether a tensor of the user's that can spill has been idle since that time.
        self.has_idle_tensor: Callable[[int], bool] = lambda since: True
        # Grows with each trim. Idle blocks give way to it: spilling one costs less than the faults.
        self._more_slack = 0
        self.resize(limit)
        # Writes start this far ahead of need. On a GPU that is only so during a pipeline.
        self._ahead = 0 if probe.is_capped else min(limit // 32, 256 * MIB)

    def resize(self, limit: int) -> None:
        self.limit = limit
        # For what no estimate foresees: on a CPU, also the program's own work between two ops.
        self._ceiling = limit - max(limit // 50, min(limit // 20, 48 * MIB))
        # For freed memory that the allocator keeps. The C heap needs more, or it is trimmed often.
        self._slack = min(limit // 5, 256 * MIB + limit // 32) if self.arena else limit // 10
        self.headroom = 0  # more of it, where a fragmented allocator's OOMs cost too much time
        self._credit = self._unread = 0

    @property
    def held(self) -> int:
        return self.resident + self.user_tensors.nbytes + self.untracked

    @property
    def room(self) -> int:
        """The bytes that can still be kept without spilling anything."""
        held = self.resident + self.user_tensors.nbytes + self.untracked
        return self._ceiling - self._slack - self.headroom - self._ahead - held

    @property
    def capacity(self) -> int:
        """The bytes that blocks and the user's large tensors may hold together."""
        return self._ceiling - self._slack - self.untracked

    @property
    def overdraft(self) -> int:
        """The bytes beyond `room` that the blocks which one tile fetches may take."""
        return self._slack // 2

    def has_room(self, need: int) -> bool:
        """Return whether `need` more bytes fit now, which is quick far from the limit."""
        self._unread += 1
        if self.probe.is_capped:  # a reading costs more than an op, and the cap is the safety net
            if self._unread >= _READINGS_APART:
                self.measure()
            return self.held + need <= self._ceiling
        self._credit -= need
        if self._credit >= 0 and self._unread < _READINGS_APART:
            return True
        self.collect()
        self._unread = 0
        self._credit = self._ceiling - max(self.probe.used(), self.held) - need
        return self._credit >= 0

    def make_room(self, need: int) -> bool:
        """Spill until `need` more bytes fit, and return whether they do."""
        self.collect()
        self._spill_for(need)
        if self.has_room(need):
            return True
        arena = self.arena
        if arena and (excess := self.probe.used() + need - self._ceiling) <= arena.idle:
            arena.shrink(excess + self._ahead // 2)
            if self.has_room(need):
                return True
        if arena:
            self._more_slack = min(self._more_slack + self.limit // 16, self._slack)
        for _ in range(2):
            self.measure()
            self._spill_for(need)
            if arena:
                arena.shrink(self.probe.used() + need - self._ceiling)
            if self.has_room(need):
                return True
        return False

    def retrying(self, allocate: Callable[[], T], operands: Sequence[Lockable] = ()) -> T:
        """Call `allocate`, and evict more and more, but none of `operands`, while it is refused.

        If the allocator refuses what the accounts allowed, its free memory is too fragmented.
        """
        shares: Sequence[int] = _SHARES_TO_FREE
        for attempt in range(_MOST_ATTEMPTS):
            try:
                return allocate()
            except RuntimeError as error:  # outside the handler, the attempt's tensors are gone
                if not is_oom(error):
                    raise
                message = str(error)
            self.collect()
            self.on_oom()
            self.before_eviction()
            held = self.held
            with locked(operands):
                if attempt < _MOST_COMPACTIONS and self.defragment(message, operands):
                    continue
                self._free(self.limit // shares[0])
            shares = shares[1:]
            if self.held >= held or not shares:
                break
        return allocate()

    def reserve(self, *sizes: int) -> None:
        """Allocate these sizes and free them, so that an OOM comes now and not in a kernel."""
        held = [torch.UntypedStorage(size, device=self.device) for size in sizes]
        del held

    def leave_workspace(self, results: int, workspace: int, operands: Sequence[Lockable]) -> None:
        """See to it, if evictions can, that a kernel gets a workspace beside its results."""
        needed = results + workspace + sum([operand.nbytes for operand in operands])
        if 2 * workspace > self.overdraft and needed <= self.capacity:
            with suppress(torch.OutOfMemoryError):
                self.retrying(partial(self.reserve, results, workspace), operands)

    def spill(self, block: Block) -> None:
        """Free this very block's memory."""
        if block.tensor is not None:
            self._evict(block)
        if block in self._leaving:
            self._land(block)

    def spill_blocks(self) -> None:
        self.collect()
        for block in self.resident_blocks():
            self.spill(block)

    def _free(self, nbytes: int) -> None:
        self._spill_for(max(0, self.room) + nbytes)
        while self._leaving:
            self._land(next(iter(self._leaving)))

    @contextmanager
    def pipelining(self, ahead: int) -> Iterator[None]:
        """Let transfers run at least that many bytes ahead of need meanwhile."""
        before, self._ahead = self._ahead, max(self._ahead, ahead, min(self.limit // 32, 256 * MIB))
        try:
            yield
        finally:
            self._ahead = before

    def widen(self, ceiling: int) -> None:
        self._ceiling = max(self._ceiling, ceiling)

    def measure(self) -> None:
        self.probe.trim()
        self._credit = self._unread = 0
        self.untracked = max(0, self._unexplained())

    def refresh(self) -> None:
        """Notice between steps, without a trim, that memory outside the accounts was freed."""
        self.collect()
        self.untracked = max(0, min(self.untracked, self._unexplained()))
        if self.arena:  # loading the next input takes memory that no op announces
            self.arena.shrink(self.probe.used() + self.limit // 3 - self._ceiling)

    def get(self, block: Block) -> Tensor:
        tensor = self._present(block)
        if block.handle is not None and self.room < -self.overdraft:
            self._evict(block)  # a reader of many blocks must not pile them up
        return tensor

    def update(self, block: Block, change: Callable[[Tensor], object]) -> None:
        """Change a block's contents in place. `change` must allocate before it writes."""

        def attempt() -> None:
            if block in self._leaving:
                self._land(block)
            tensor = self._present(block)
            self._forget_copy(block)
            change(tensor)

        self.retrying(attempt)

    def prefetch(self, blocks: Iterable[Block], working: int = 0) -> None:
        """Start to read the spilled ones among `blocks`, as far as the read-ahead room goes.

        It stops at a block that a tile which takes `working` bytes would push out again.
        """
        window = 2 * self._ahead if self.probe.is_capped else self._ahead
        allowance = window - sum(block.nbytes for block in self._arriving)
        spare = self.capacity - self.headroom - self._ahead - working
        for block in dict.fromkeys(blocks):
            spare -= block.nbytes
            if block.tensor is None and block.handle is not None:
                allowance -= block.nbytes
                if allowance < 0 or spare < 0 or not self.make_room(block.nbytes):
                    return
                if block.tensor is None:
                    try:
                        self._fetch(block)
                    except torch.OutOfMemoryError:
                        return

    def _unexplained(self) -> int:
        idle = self.arena.idle if self.arena else 0
        return self.probe.used() - self.resident - self.user_tensors.nbytes - idle

    def _spill_for(self, need: int) -> None:
        for block in [block for block, transfer in self._leaving.items() if transfer.done()]:
            self._land(block)
        while self.room + self._leaving_bytes < need + self._more_slack:
            if (entry := self._next_to_leave()) is None or entry[0] == AWAITED:
                break
            self._evict_one()
        while self.room + self._leaving_bytes < need and self._evict_one():
            pass
        while self._leaving and self.room + self._ahead < need:
            self._land(next(iter(self._leaving)))

    def _evict_one(self) -> bool:
        self.before_eviction()
        if (entry := self._next_to_leave()) is None:
            return self.user_tensors.evict(None, 0)
        group, since, _, block = entry
        is_younger = group == IDLE and self.has_idle_tensor(since)
        if is_younger and self.user_tensors.evict(since, self.limit // 5):
            return True
        if group == AWAITED and self.user_tensors.evict(None, self.limit * 2 // 5):
            return True
        self._evict(block)
        return True
