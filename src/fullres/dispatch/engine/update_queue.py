"""Reorders an optimiser's calls over lists, so that its state crosses PCIe once each way.

Each such call sweeps all the state. They are queued instead, and run a few parameters at a time:

    as called    lerp_ [a b c]   mul_ [a b c]   addcdiv_ [a b c]
    as run       lerp_ mul_ addcdiv_ [a]        ... [b]        ... [c]

Calls wait only inside `Optimizer.step`, and only until anything else touches one of their storages.
Any other call over lists runs at once, in the same batches.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from ...ir.tiles import storage_of
from ...ops.registry import Layout
from ..calls import foreach
from ..calls.op_info import OpCall, map_tensors
from ..offload.streaming import StateStreamer
from ..offload.swap import install
from ..pytorch import torch_private
from ..storage.record import State, StorageRecord

_BATCH = 1 / 2  # of the streamer's window
_MOST_AHEAD = 32  # batches
_key_of, _is_nested = torch_private.storage_key, attrgetter("is_nested")


@dataclass(eq=False)
class QueuedCall:
    call: OpCall  # Its lists lose each tensor that has been used, so that temporaries die.
    results: list[Any]  # without memory until their turn, or None if the caller is still waiting


@dataclass(eq=False)
class Chain:
    """The elements of queued calls that share storages, and so must keep their order."""

    elements: list[tuple[int, int]] = field(default_factory=list)  # call, and place in its lists
    keys: list[int] = field(default_factory=list)  # of its storages
    records: list[StorageRecord] = field(default_factory=list)  # of the operands that exist
    made: int = 0  # the bytes of its results


class UpdateQueue:
    """Owns the calls that have returned to the program, but have not run yet."""

    def __init__(self, streamer: StateStreamer, run: Callable[[OpCall], Any]) -> None:
        self.streamer, self.storages, self._run = streamer, streamer.storages, run
        self.calls: list[QueuedCall] = []
        self.is_running = False
        self._chains: dict[int, Chain] = {}  # by storage
        self._order: list[Chain] = []

    def accepts(self, call: OpCall) -> bool:
        """Return whether this is a call over lists that involves large or queued storages."""
        if not call.info.is_foreach or self.is_running or call.device != self.storages.device:
            return False
        keys, records = set(map(_key_of, call.tensors)), self.storages.records
        if 0 in keys or (records.keys().isdisjoint(keys) and self._chains.keys().isdisjoint(keys)):
            return False
        return not any(map(_is_nested, call.tensors)) and foreach.length_of(call) > 0

    def must_precede(self, call: OpCall) -> bool:
        """Return whether the queued calls have to run before this one."""
        if call.info.needs_storage or call.info.is_composite:
            return True
        return any(not key or key in self._chains for key in map(_key_of, call.tensors))

    def add(self, call: OpCall) -> Any:
        """Queue a call that it `accepts`, and return its results. The queue may run meanwhile."""
        shared = [a for a in (*call.args, *call.kwargs.values()) if isinstance(a, Tensor)]
        if any(_key_of(tensor) in self._chains for tensor in shared):
            self.run()
        if not (can_wait := self._can_wait(call, shared)):
            self.run()
        for tensor in chain(*foreach.tensor_lists(call)):
            self.streamer.slot_of(tensor, is_state=_key_of(tensor) not in self._chains)
        count = foreach.length_of(call) * call.info.returns_tensors
        results: list[Any] = [None] * count
        if can_wait:
            increment_version(call.info.targets(call.args, call.kwargs))  # as its kernel would
            call = self.storages.pool.retrying(partial(_snapshot, call))
            results = [self._promise(tensor) for tensor in call.args[0][:count]]
        own_lists = foreach.select(call, range(foreach.length_of(call)))
        own_lists.tensors.clear()
        self._link(QueuedCall(own_lists, results), can_wait)
        if can_wait:
            return results.copy() if count else None
        self.run()
        return results if count else None

    def run(self) -> None:
        """Run all that is queued. After an error, the parameters still to come stay as they are."""
        if not self.calls or self.is_running:
            return
        batches = list(self._batches())
        self.is_running, self._chains, self._order = True, {}, []
        try:
            with torch.no_grad():
                for number, batch in enumerate(batches):
                    later = [each.records for each in batches[number + 1 : number + _MOST_AHEAD]]
                    self.streamer.before_update(batch.records, chain(*later), batch.made)
                    self._run_batch(batch)
        finally:
            self.is_running, self.calls = False, []
            for record in self.storages.virtual_records():
                if record.state is State.QUEUED:
                    self.storages.abandon(record)

    def _can_wait(self, call: OpCall, shared: list[Tensor]) -> bool:
        """Return whether the call is sure to succeed later, and nothing could tell the delay."""
        info, storages = call.info, self.storages
        if not foreach.is_elementwise(info) or len(info.written) != info.in_place:
            return False
        if not torch_private.is_in_optimizer_step() or not foreach.is_uniform(call):
            return False
        lists = foreach.tensor_lists(call)
        for lead, *others in zip(*lists):
            key = _key_of(lead)
            if not key or any(_key_of(t) == key and not t.is_set_to(lead) for t in others):
                return False
        records = filter(None, map(storages.find, chain(*lists)))
        if any(record.is_escaped or record.busy for record in records):
            return False
        if any(record.is_virtual for record in filter(None, map(storages.find, shared))):
            return False
        return _gives_its_own_type(call)

    def _promise(self, like: Tensor) -> Tensor:
        layout = Layout(tuple(like.shape), like.stride(), like.dtype)
        return self.storages.new_queued(layout, like.nbytes)

    def _link(self, queued: QueuedCall, waits: bool) -> None:
        """Add each element of a call to its storages' chain, or unless it `waits` to a new one."""
        number, records = len(self.calls), self.storages.records
        self.calls.append(queued)
        lists = foreach.tensor_lists(queued.call)
        is_promised = waits and bool(queued.results)
        for place, tensors in enumerate(zip(*lists, *[queued.results] * is_promised)):
            keys = list(dict.fromkeys(map(_key_of, tensors)))
            chains = self._chains if waits else {}
            linked = list(dict.fromkeys([chains[key] for key in keys if key in chains]))
            if not linked:
                linked.append(Chain())
                self._order += linked
            own, *others = linked
            for other in others:
                _merge(own, other)
                chains.update(dict.fromkeys(other.keys, own))
                other.elements = []
            own.elements.append((number, place))
            if queued.results and foreach.is_elementwise(queued.call.info):
                own.made += tensors[0].nbytes
            for key in keys:
                if key not in chains:
                    chains[key] = own
                    own.keys.append(key)
                    if (record := records.get(key)) and record.state is not State.QUEUED:
                        own.records.append(record)

    def _batches(self) -> Iterator[Chain]:
        """Yield the chains in the program's order, merged until each is worth its kernels."""
        batch, nbytes, most = Chain(), 0, _BATCH * self.streamer.window
        for each in [each for each in self._order if each.elements]:
            size = each.made + sum([record.nbytes for record in each.records])
            if nbytes and size and nbytes + size > most:
                yield batch
                batch, nbytes = Chain(), 0
            _merge(batch, each)
            nbytes += size
        yield batch

    def _run_batch(self, batch: Chain) -> None:
        places: dict[int, list[int]] = {}
        for number, place in sorted(batch.elements):
            places.setdefault(number, []).append(place)
        for number, chosen in places.items():
            queued = self.calls[number]
            returned = self._run(foreach.select(queued.call, chosen))
            for place, result in zip(chosen, returned or ()):
                if queued.results[place] is None:
                    queued.results[place] = result
                else:
                    self._fulfil(queued.results[place], result)
                    queued.results[place] = None
            for tensors in queued.call.args:
                for place in chosen if isinstance(tensors, list) and tensors else ():
                    tensors[place] = None

    def _fulfil(self, promised: Tensor, result: Tensor) -> None:
        """Give a promised tensor the memory or the node of the kernel's result."""
        storages = self.storages
        record, source = storages.find(promised), storages.find(result)
        assert record is not None
        if source is not None and source.state is State.SWAPPED:
            self.streamer.evictor.make_readable(source)
        if source is not None and source.node is not None:
            record.view, record.dtype = source.view, source.dtype
            record.move_to(State.LAZY, source.node)
        else:
            if source is not None:
                storages.abandon(source)
            install(storages, record, storage_of(result))


def _merge(chain: Chain, other: Chain) -> None:
    chain.elements += other.elements
    chain.keys += other.keys
    chain.records += other.records
    chain.made += other.made


def _snapshot(call: OpCall) -> OpCall:
    """Return the call with tensors of its own, since the program may reshape or rebind its."""

    def keep(argument: Any) -> Any:
        if isinstance(argument, Tensor):
            return argument.clone()
        return map_tensors(Tensor.detach, argument)

    kwargs = {name: keep(argument) for name, argument in call.kwargs.items()}
    return OpCall(call.info, tuple(map(keep, call.args)), kwargs)


def _gives_its_own_type(call: OpCall) -> bool:
    """Try the kernel on one value, and return whether it runs and keeps the type."""
    scalars = [a for argument in call.args if isinstance(argument, list) for a in argument]
    if any(isinstance(scalar, (complex, bool)) for scalar in scalars):
        return False
    first = foreach.select(call, [0])
    args = [
        map_tensors(lambda t: t.new_empty((1,) * bool(t.dim())), a) if isinstance(a, list) else a
        for a in first.args
    ]
    try:
        returned = call.info.kernel(*args, **call.kwargs)
    except RuntimeError:
        return False
    return not returned or returned[0].dtype == call.args[0][0].dtype
