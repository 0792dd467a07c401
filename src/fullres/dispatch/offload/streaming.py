"""Streams weights, gradients and optimiser state that exceed their share of a GPU's budget.

A fixed part of them stays resident. The rest passes through a small ring, beside the kernels:

    host --H2D, ahead of need--> in use --D2H, if it has changed--> host

The order of need comes from the last cycle of the program, or from the caller where that knows it.
Like a step's plan, this only says when to swap, so a wrong prediction changes no value.
"""

from collections import OrderedDict
from collections.abc import Container, Iterable, Iterator, Sequence
from heapq import heapify, heappop, heappush
from itertools import count, islice

import torch
from torch import Tensor

from ...planner.visit_history import VisitHistory
from ..calls.footprint import footprint
from ..calls.op_info import OpCall
from ..pytorch import torch_private
from ..storage.record import State, StorageRecord
from .evictor import Evictor

_NO_GRAD, _FORWARD, _BACKWARD = range(3)  # the phases of a program
_GOLDEN = (5**0.5 - 1) / 2  # Its multiples spread the streamed storages evenly over the layers.
# Shares of the capacity.
_WINDOW = 1 / 16  # of the copies that are under way, in each direction
_LEAST_ALLOWANCE = 1 / 2  # State that fits in this stays, however large the activations are.
_LINGERING = 1 / 4  # for the operands of the last few ops, in an update
_WAKING = 1 / 8  # So much state has to be fetched on demand, in one step, before streaming starts.
_MOST_AHEAD, _MOST_PER_LOOK, _MOST_LINGERING = 64, 12, 6  # visits
_LAP = 4  # times all the state, in bytes visited. The activations' peak is kept for two laps.


class StateSlot:
    """One weight or buffer, or the gradients that take one place in step after step."""

    __slots__ = "is_in_step", "rank", "record", "visited_at"

    def __init__(self, record: StorageRecord, rank: float, visited_at: int) -> None:
        self.record, self.rank, self.visited_at = record, rank, visited_at
        self.is_in_step = False

    @property
    def worth(self) -> float:
        """The order of eviction. What a step reads is needed more often than what updates do."""
        if self.is_in_step:
            return 3 + self.rank
        return (0 if self.record.graph_task_id >= 0 else 1 + self.record.is_weight) + self.rank


class StateStreamer:
    """Owns the choice of which lasting storages are resident. It sleeps while all of them are."""

    def __init__(self, evictor: Evictor) -> None:
        self.evictor, self.swapper = evictor, evictor.swapper
        self.storages, self.pool = evictor.storages, evictor.pool
        self.is_awake = self._has_seen_step = False
        self._peak = self._last_peak = 0  # of all else that is alive, in this lap and the last
        self._credit = self._credit_per_look = 0  # bytes to visit before the next look ahead
        self._reset()

    @property
    def window(self) -> int:
        return int(_WINDOW * self.pool.capacity)

    def note_misses(self, call: OpCall) -> None:
        """Wake up if the call, with those before it in this step, lacks much of its state."""
        for record in map(self.storages.find_weight, call.tensors):
            if record is not None and record.state is State.SWAPPED:
                is_state = not record.activation and record.graph_task_id < 0
                self._missed += record.nbytes if is_state or record.is_weight else 0
        if self._missed > _WAKING * self.pool.capacity:
            self.wake()

    def wake(self) -> None:
        if not self.is_awake:
            self.is_awake = True
            self._adopt_state(gradients=False)
            self._bind_gradients()

    def sleep(self) -> None:
        """Leave all storages to the reactive policy, without copies that could go stale unseen."""
        for record in list(self.storages.records.values()):
            if record.is_lasting:
                self.evictor.discard_copy(record)
                self.storages.set_lasting(record, False)
        self.is_awake = False
        self._reset()

    def before_call(self, call: OpCall) -> None:
        """Fetch the state that an op uses, and start the copies for the ops after it."""
        if (transient := self._transient_bytes()) > self._peak:
            self._peak = transient
        info, in_backward = call.info, torch_private.backward_pass() >= 0
        tensors = call.tensors[1:] if info.ignores_first else call.tensors
        is_update = info.is_pointwise and not in_backward and _is_update(call)
        if is_update and not self._survivors.isdisjoint(map(self.storages.find, tensors)):
            for record in self._survivors.intersection(map(self.storages.find, tensors)):
                self._adopt(record)  # It was only taken for an activation.
                self._survivors.remove(record)
        slots = [*filter(None, map(self.slot_of, tensors))]
        if returned := self.swapper.returned:  # A recomputation has fetched its sources.
            slots[:0] = [self._slots[r] for r in returned if r not in self._recent and r.is_lasting]
            returned.clear()
        if not slots:
            return
        self._pass_on_slots(slots if is_update else ())
        in_forward = torch.is_grad_enabled() and not is_update
        phase = _BACKWARD if in_backward else _FORWARD if in_forward else _NO_GRAD
        for slot in slots:
            self._history.add(slot, phase)
            slot.is_in_step |= phase != _NO_GRAD
        now, h2d_copies = [slot.record for slot in slots], self.swapper.h2d_copies
        self._note_visit(now, lingers=is_update and self._history.period is None)
        away = [record for record in now if record.state is State.SWAPPED]
        # Looking ahead takes the host's time, so small storages share one look.
        self._credit -= max(self._credit_per_look // _MOST_PER_LOOK, *[r.nbytes for r in now])
        if self._credit <= 0 or not all(record in h2d_copies for record in away):
            spare = 2 * max([r.nbytes for r in now]) if is_update else footprint(call).nbytes
            self._move(now, self._expected(in_backward), spare, is_update)
        for record in away:
            if record in h2d_copies:
                self.evictor.clock.wait_until(h2d_copies[record].done_at)
                self.swapper.swap_in(record, keep_copy=True)  # A write will discard that.
        if not self._visited and not self.storages.virtual_bytes:  # A lap has ended.
            self._sleep_if_all_fits()

    def slot_of(self, tensor: Tensor, is_state: bool = False) -> StateSlot | None:
        """Return the slot of a tensor that outlives a step, as weights and swapped state do."""
        if (record := self.storages.find_weight(tensor)) is None:
            return None
        slot, is_away = self._slots.get(record), record.state is State.SWAPPED
        if slot is not None:  # A gradient that had no room will have none after its use.
            return self._adopt(record) if is_away and not record.is_lasting else slot
        is_state = is_state or (is_away and not record.activation)
        is_state = (is_state and record.graph_task_id < 0) or record.is_weight
        return self._adopt(record) if is_state else None

    def before_update(
        self, now: Sequence[StorageRecord], upcoming: Iterable[StorageRecord], spare: int
    ) -> None:
        """Start the copies for an update in a known order. Its results take `spare` bytes."""
        self._note_visit(now, lingers=False)
        self._move(now, upcoming, spare, is_update=True)

    def begin_step(self, growth: int) -> int:
        """Shrink the state for a step whose tensors take `growth` more bytes at their peak.

        Returns the bytes that the step must leave free for weights which are yet to come.
        """
        storages, pool = self.storages, self.pool
        if not self.is_awake:
            if growth <= pool.room or storages.state_bytes <= _LEAST_ALLOWANCE * pool.capacity:
                return 0
            self.wake()
        self._adopt_state(gradients=True)
        self._peak = max(self._peak, self._transient_bytes() + growth)
        allowance = self._allowance()
        pool.before_eviction()
        self._evict(storages.lasting_resident - allowance, {*self._recent, *self._arriving})
        self._land(pool.limit, 0)
        weights = [r for r, slot in self._slots.items() if slot.is_in_step and r.is_lasting]
        away = [record.nbytes for record in weights if record.state is State.SWAPPED]
        knows_weights, self._has_seen_step = self._has_seen_step, True
        if knows_weights and not away:
            return 0
        ring = self.window + max(away, default=self.window)
        coming = min(allowance + ring - storages.lasting_resident, storages.virtual_bytes)
        return max(0, coming - self.swapper.h2d_bytes)

    def end_backward(self) -> None:
        self._missed = 0
        if self.is_awake:
            self._bind_gradients()
            self._sleep_if_all_fits()

    def _reset(self) -> None:
        self._history = VisitHistory[StateSlot]()
        self._slots: dict[StorageRecord, StateSlot] = {}
        self._gradients: list[StateSlot] = []  # in the order in which a backward pass makes them
        self._survivors: set[StorageRecord] = set()  # activations that outlived a backward pass
        self._updated: list[StateSlot] = []  # by the last few ops
        self._serials = count(1)
        self._victims: list[tuple[float, int, StateSlot]] = []  # a heap of the slots in `_resident`
        self._resident: OrderedDict[StateSlot, None] = OrderedDict()  # the longest idle first
        self._recent: dict[StorageRecord, None] = {}
        self._arriving: dict[StorageRecord, None] = {}
        self._leaving: dict[StorageRecord, None] = {}
        self._missed = self._visited = self._peak = self._last_peak = 0
        self._credit = self._credit_per_look = 0
        self._has_seen_step = False
        self.swapper.returned.clear()

    def _transient_bytes(self) -> int:
        storages = self.storages
        return storages.nbytes + storages.virtual_bytes - storages.lasting_bytes

    def _allowance(self) -> int:
        """Return how many bytes of state stay resident between their uses."""
        capacity, peak = self.pool.capacity, max(self._peak, self._last_peak)
        return max(capacity - peak - peak // 8 - 2 * self.window, int(_LEAST_ALLOWANCE * capacity))

    def _adopt(self, record: StorageRecord) -> StateSlot:
        slot = self._slots.get(record) or self._new_slot(record)
        if not record.is_lasting:
            self.storages.set_lasting(record, True)
            if record.graph_task_id < 0:  # It has been counted among the activations.
                self._peak -= record.nbytes
                self._last_peak -= record.nbytes
        self._offer(slot)
        return slot

    def _new_slot(self, record: StorageRecord) -> StateSlot:
        rank = next(self._serials) * _GOLDEN % 1
        slot = self._slots[record] = StateSlot(record, rank, self._history.count)
        return slot

    def _adopt_state(self, gradients: bool) -> None:
        for record in list(self.storages.records.values()):
            is_ours = record.counted or record.state is State.SWAPPED
            if is_ours and not record.activation and (gradients or record.graph_task_id < 0):
                self._adopt(record)

    def _bind_gradients(self) -> None:
        """Give each gradient the slot of its forerunner, so that the history foresees its use."""
        records = list(self.storages.records.values())
        self._forget_the_dead()
        self._survivors = {r for r in records if r.activation and r.graph_task_id < 0}
        gradients = [record for record in records if record.graph_task_id >= 0]
        if all(record in self._slots for record in gradients):
            return
        for slot, record in zip(self._gradients, gradients):
            slot.record, slot.is_in_step, self._slots[record] = record, False, slot
        self._gradients = [self._slots.get(r) or self._new_slot(r) for r in gradients]

    def _pass_on_slots(self, updated: Sequence[StateSlot]) -> None:
        """Give the slot of state that has just died to its heir, as after `ema = 0.9 * ema`."""
        for slot in self._updated:
            old = slot.record
            if old.storage() is None and old.graph_task_id < 0:
                newest = islice(reversed(self.storages.state.values()), _MOST_LINGERING)
                heirs = [r for r in newest if r.nbytes == old.nbytes and r not in self._slots]
                if heirs and heirs[0].graph_task_id < 0:
                    slot.record, self._slots[heirs[0]] = heirs[0], slot
                    self._slots.pop(old, None)
                    self.storages.set_lasting(slot.record, True)
                    self._offer(slot)
        alive = [slot for slot in self._updated if slot.record.is_lasting]
        self._updated = list(dict.fromkeys([*updated, *alive]))[:3] if updated else []

    def _forget_the_dead(self) -> None:
        records = self.storages.records
        self._slots = {r: slot for r, slot in self._slots.items() if records.get(r.key) is r}
        self._resident = OrderedDict.fromkeys(s for s in self._resident if s.record in self._slots)
        self._victims = [(slot.worth, id(slot), slot) for slot in self._resident]
        heapify(self._victims)

    def _sleep_if_all_fits(self) -> None:
        storages = self.storages
        has_all = not any(slot.record.state is State.SWAPPED for slot in self._gradients)
        if has_all and storages.lasting_resident == storages.lasting_bytes <= self._allowance():
            self.sleep()

    def _offer(self, slot: StateSlot) -> None:
        """Make a slot a candidate for eviction."""
        if slot not in self._resident:
            self._resident[slot] = None
            heappush(self._victims, (slot.worth, id(slot), slot))

    def _expected(self, in_backward: bool) -> Iterator[StorageRecord]:
        for slot, phase in self._history.upcoming(_MOST_AHEAD):
            if in_backward and phase != _BACKWARD:
                return  # The step's plan has no room for the optimiser's state.
            if slot.record.counted or slot.record.is_virtual:
                yield slot.record

    def _move(
        self, now: Sequence[StorageRecord], upcoming: Iterable[StorageRecord], spare: int,
        is_update: bool,
    ) -> None:  # fmt: skip
        """Let earlier ops' state leave, and start to fetch this op's and what comes after it."""
        h2d_copies, pool, window = self.swapper.h2d_copies, self.pool, self.window
        self._credit = self._credit_per_look = window // 4
        soon = self._look_ahead(now, upcoming, window)
        self._cancel_mistakes(soon, window)
        wanted = [r for r in soon if r.state is State.SWAPPED and r not in h2d_copies]
        need = sum([record.nbytes for record in wanted]) + spare * bool(wanted or is_update)
        in_use = sum([r.nbytes for r in self._recent if r.is_lasting and r.counted])
        excess = self.storages.lasting_resident - in_use - self._allowance()
        # Where state is written, there is to be room before its D2H copy ends.
        short = need + window * is_update - pool.room if need else 0
        if not (wanted or self._leaving or excess > 0 or short > 0):
            return
        pool.before_eviction()
        self._evict(max(excess, short), soon)
        self._land(need, window)
        for record in wanted:
            if record.state is not State.SWAPPED or record.nbytes + spare > pool.room:
                break
            try:
                self.evictor.start_h2d(record)
            except torch.OutOfMemoryError:
                break
            self._arriving[record] = None

    def _cancel_mistakes(self, soon: Container[StorageRecord], window: int) -> None:
        """Free the buffers of H2D copies that were not needed after all, but for the latest."""
        h2d_copies = self.swapper.h2d_copies
        self._arriving = {record: None for record in self._arriving if record in h2d_copies}
        for record in [record for record in reversed(self._arriving) if record not in soon]:
            if (window := window - record.nbytes) < 0:
                self.evictor.cancel_h2d(record)

    def _look_ahead(
        self, now: Sequence[StorageRecord], upcoming: Iterable[StorageRecord], window: int
    ) -> dict[StorageRecord, None]:
        """Return the storages that should be resident or on their way, in the order of need."""
        soon, total, away = dict.fromkeys(now), 0, 0
        for record in upcoming:
            if record not in soon:
                is_away = record.state is State.SWAPPED
                if total > 4 * window or (is_away and away and away + record.nbytes > window):
                    break
                soon[record] = None
                total, away = total + record.nbytes, away + is_away * record.nbytes
        return soon

    def _note_visit(self, now: Sequence[StorageRecord], lingers: bool) -> None:
        """Note the storages that are in use. If it `lingers`, the last few ops' still are."""
        recent, lingering = dict.fromkeys(now), lingers and _LINGERING * self.pool.capacity
        for record in list(self._recent)[:_MOST_LINGERING] if lingering else ():
            if record not in recent and (lingering := lingering - record.nbytes) >= 0:
                recent[record] = None
        self._recent = recent
        for record in now:
            self._leaving.pop(record, None)
            if record.is_lasting:
                slot = self._slots[record]
                slot.visited_at = self._history.count
                self._offer(slot)
                self._resident.move_to_end(slot)
                self._visited += record.nbytes
        if self._visited > _LAP * self.storages.lasting_bytes:
            self._visited, self._peak, self._last_peak = 0, 0, self._peak
            self._forget_the_dead()

    def _evict(self, nbytes: int, spared: Iterable[StorageRecord]) -> None:
        """Choose storages to leave, until that many bytes are leaving. Their D2H copies start."""
        self._leaving = {record: None for record in self._leaving if record.counted}
        nbytes -= sum([record.nbytes for record in self._leaving])
        put_back, spared = [], {*spared, *self._recent} if nbytes > 0 else set()
        while nbytes > 0 and (slot := self._next_victim()) is not None:
            record = slot.record
            if not record.is_lasting or record in self._leaving:
                continue
            if record in spared or (record.counted and not self._can_leave(record)):
                put_back.append(slot)
            elif record.counted:
                if record not in self.swapper.d2h_copies:
                    self.evictor.start_d2h(record)
                self._leaving[record] = None
                nbytes -= record.nbytes
        for slot in put_back:
            self._offer(slot)

    def _next_victim(self) -> StateSlot | None:
        """Take a slot that the program's loop no longer visits, or else the one of least worth."""
        resident, period = self._resident, self._history.period
        oldest = next(iter(resident), None)
        if oldest and period and self._history.count - oldest.visited_at > 2 * period:
            del resident[oldest]
            return oldest
        while self._victims:
            worth, _, slot = heappop(self._victims)
            if slot in resident and worth < slot.worth:
                heappush(self._victims, (slot.worth, id(slot), slot))
            elif slot in resident:
                del resident[slot]
                return slot
        return None

    def _can_leave(self, record: StorageRecord) -> bool:
        is_free = not self.storages.freezes and self.evictor.is_swappable(record)
        return is_free and self.storages.can_move(record)

    def _land(self, need: int, window: int) -> None:
        """Free the leaving storages whose copy is old, or whose memory is needed now."""
        d2h_copies, leaving = self.swapper.d2h_copies, self._leaving
        behind = sum([record.nbytes for record in leaving])
        for record in list(leaving):
            behind -= record.nbytes
            d2h = d2h_copies.get(record)
            if d2h is None or not self._can_leave(record):
                del leaving[record]
                if record.is_lasting:
                    self._offer(self._slots[record])
            elif d2h.transfer is None or behind >= window or self.pool.room < need:
                del leaving[record]
                self.evictor.swap_out(record, "since it is streamed")


def _is_update(call: OpCall) -> bool:
    """Return whether a pointwise op is arithmetic on state, as in an optimiser or an average."""
    is_recorded = torch.is_grad_enabled() and any(t.requires_grad for t in call.tensors)
    return not is_recorded and call.info.name != "_to_copy"
