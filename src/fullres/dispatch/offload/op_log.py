"""Records how activations were computed, so that one can be dropped and computed again.

A `Version` stands for the contents of one storage between two writes. Recording holds no large
tensor alive. Only when a version is dropped are its sources held, and a write to one of them then
brings the dropped storage back first.

    x --conv--> c --norm--> n0 --relu_--> n1

Here autograd keeps `c` and `n1`. To drop `n1`, hold `c` and replay two ops: `n0` was overwritten.
"""

from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import nullcontext
from functools import cache
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor, UntypedStorage

from ...devices.tuning import TUNING
from ...ir.tiles import storage_of
from ...sizes import MIB
from ..calls.footprint import workspace_of
from ..calls.op_info import CONSTANTS, OpCall, OpInfo, info_of, tensors_in
from ..pytorch import torch_private
from ..pytorch.backend_flags import Flags, current_flags
from ..storage.record import StorageRecord
from ..storage.table import StorageTable
from .swap import bytes_in

_GENERATION = 256  # ops. No recipe reaches into an earlier one through a dead storage.
# Beside pointwise ops, those that give the same values at every call, up to rounding.
_REPEATABLE = (
    "convolution", "mm", "addmm", "bmm", "baddbmm", "native_batch_norm", "cudnn_batch_norm",
    "miopen_batch_norm", "native_layer_norm", "native_group_norm", "_fused_rms_norm", "_softmax",
    "_log_softmax", "_safe_softmax", "cat", "stack", "roll", "flip", "repeat", "glu", "im2col",
    "pixel_shuffle", "pixel_unshuffle", "channel_shuffle", "index", "index_select", "gather",
    "embedding", "sum", "mean", "zeros", "new_zeros", "grid_sampler_2d", "grid_sampler_3d",
)  # fmt: skip
_REPEATABLE_FAMILIES = "_pad", "_pool", "upsample_"
# The program or the backward pass looks for the input's elements that equal their result, bit for
# bit. A replayed convolution need not repeat its bits, because cuDNN may change its algorithm.
_COMPARING = {
    "amax", "amin", "aminmax", "max", "min", "median", "nanmedian", "linalg_vector_norm", "norm",
    "dist", "scatter_reduce", "index_reduce", "segment_reduce", "_cdist_forward", "_pdist_forward",
    "sort", "topk", "kthvalue", "mode", "cummax", "cummin",
}  # fmt: skip
_MASKED_SCALE = torch.ops.aten.native_dropout_backward.default
_serials = count()


class Version:
    """It has a `record` or a `small` storage for as long as its storage holds these contents."""

    __slots__ = (
        "__weakref__",
        "dependants",
        "drops",
        "nbytes",
        "record",
        "replay",
        "result",
        "small",
    )

    def __init__(self, record: StorageRecord | None, small: UntypedStorage | None = None) -> None:
        self.record, self.small, self.nbytes = record, small, record.nbytes if record else 0
        self.replay: Replay | None = None
        self.drops = 0
        self.result = 0  # its place among the results of the replay
        self.dependants: dict[StorageRecord, None] = {}  # dropped, and computed from this


class Operand(NamedTuple):
    version: Version
    dtype: torch.dtype
    offset: Any
    shape: Sequence[int]
    strides: Sequence[int]


class Replay:
    """One call of an op, with an `Operand` for each tensor."""

    __slots__ = (
        "args", "flags", "info", "kwargs", "nbytes", "operands", "position", "seconds", "serial",
        "workspace",
    )  # fmt: skip

    def __init__(self, call: OpCall, nbytes: int, seconds: float, flags: Flags | None) -> None:
        self.info, self.kwargs, self.flags = call.info, call.kwargs, flags
        self.nbytes, self.seconds, self.serial = nbytes, seconds, next(_serials)
        self.position: int | None = None  # in a step that follows a plan
        self.workspace = 0
        self.args: list[Any] = []
        self.operands: list[Version] = []


class Recipe(NamedTuple):
    """All that it takes to compute one version again."""

    replays: list[Replay]  # in their original order, so the last one gives the version
    result: int
    sources: list[Version]  # those that still exist
    temporaries: list[tuple[Version, Replay]]  # those that must be computed on the way
    seconds: float
    peak: int  # the bytes that the replays allocate, at most, at one time

    @property
    def at_once(self) -> int:
        """The memory that it takes, with its sources."""
        return self.peak + sum([source.nbytes for source in self.sources])


class ReplayLog:
    """Knows the present version of each storage that a recorded op has read or made."""

    def __init__(self, storages: StorageTable) -> None:
        self.storages = storages
        self.versions: dict[StorageRecord, Version] = {}
        self.position: int | None = None  # of the running op, in a step that follows a plan
        self._small: WeakValueDictionary[int, Version] = WeakValueDictionary()  # held by replays

    def begin(self, call: OpCall, nbytes: int, flops: int, seconds: float) -> Replay | None:
        """Note the operands of an op that is about to run, unless it cannot be run again."""
        return self._record(call, nbytes, flops, seconds) if is_replayable(call.info) else None

    def can_replay(self, call: OpCall, nbytes: int) -> bool:
        """Return whether `begin` would most likely record such a call."""
        exposed = [r.nbytes for r in call.records if self.storages.may_change_unseen(r)]
        return is_replayable(call.info) and max(exposed, default=0) <= _largest_copy(nbytes)

    def _record(self, call: OpCall, nbytes: int, flops: int, seconds: float) -> Replay | None:
        # Other ops depend on no setting, unless the default type gives that of their result.
        plain = not flops and call.tensors and call.tensors[0].is_floating_point()
        replay = Replay(call, nbytes, seconds, None if plain else current_flags())
        replay.position, args = self.position, call.args
        replay.workspace = workspace_of(call, self.storages.pool) if flops else 0
        if call.info.is_norm and args[5]:  # the running statistics must be updated only once
            args = (*args[:3], None, None, *args[5:])
        try:
            replay.args = [a if type(a) in CONSTANTS else self._operand(a, replay) for a in args]
        except _NotRepeatable:
            return None
        return None if call.kwargs and tensors_in(call.kwargs.values()) else replay

    def finish(self, replay: Replay, returned: Any) -> None:
        """Make `replay` the way to compute each large tensor that it returned."""
        for place, tensor in enumerate((returned,) if isinstance(returned, Tensor) else returned):
            record = None if tensor is None else self.storages.find(tensor)
            if record is not None and record.activation and record not in self.versions:
                version = self.versions[record] = Version(record)
                version.replay, version.result = replay, place

    def add_dropout(self, call: OpCall, returned: tuple[Tensor, Tensor], seconds: float) -> None:
        """Record a dropout as the product of its input and its mask, which needs no new draw."""
        (x, share, training), (result, mask) = call.args, returned
        if training and share < 1 and x.stride() == result.stride() == mask.stride():
            product = OpCall(info_of(_MASKED_SCALE), (x, mask, 1 / (1 - share)), {})
            if replay := self._record(product, result.nbytes, 0, seconds):
                self.finish(replay, result)

    def keep_bits(self, call: OpCall) -> None:
        """Rule out dropping the operands of an op in which its result may be looked for."""
        if compares_bits(call):
            for record in call.records:
                self.forbid(record)

    def forbid(self, record: StorageRecord) -> None:
        """Rule out dropping the storage's present contents."""
        if (version := self.versions.get(record)) is not None:
            version.replay = None

    @property
    def is_active(self) -> bool:
        """Whether the log knows of any storage."""
        return bool(self.versions or self._small)

    def versions_of(self, tensor: Tensor) -> list[Version]:
        """Return the present version of a storage. One that has grown large may have two."""
        key = torch_private.storage_key(tensor)
        record = self.storages.records.get(key)
        found = record and self.versions.get(record), self._small.get(key) if self._small else None
        return [version for version in found if version]

    def retire(self, version: Version) -> None:
        """Note that the version's storage has died, or is about to be written to."""
        if version.record is not None:
            del self.versions[version.record]
        elif version.small is not None:
            del self._small[torch_private.key_of(version.small)]
        version.record = version.small = None
        replay = version.replay
        if replay and replay.position is None:  # Or a loop would chain its ops without end.
            first = replay.serial - replay.serial % _GENERATION
            if any(v.replay and v.replay.serial < first for v in replay.operands):
                version.replay = None

    def clear(self) -> None:
        """Forget all that no dropped storage depends on, so that the log ends with the step."""
        for version in [*self.versions.values(), *self._small.values()]:
            version.replay = None
            if not version.dependants:
                self.retire(version)

    def recipe(self, record: StorageRecord, through: Container[int | None] = ()) -> Recipe | None:
        """Return how to compute a storage from storages that exist, if a few ops will do.

        The ops at the positions `through` are replayed even if their results still exist.
        """
        version = self.versions.get(record)
        if version is None or version.replay is None:
            return None
        replays, sources, temporaries = [version.replay], dict[Version, None](), {}
        for replay in replays:
            for operand in replay.operands:
                exists = operand.small is not None or (operand.record and operand.record.storage())
                if exists and not (operand.replay and operand.replay.position in through):
                    sources[operand] = None
                elif operand.replay is None or len(replays) > TUNING.longest_recipe:
                    return None
                else:
                    temporaries[operand] = operand.replay
                    if operand.replay not in replays:
                        replays.append(operand.replay)
        replays.sort(key=lambda replay: replay.serial)
        seconds = sum([replay.seconds for replay in replays])
        peak = _peak(replays, temporaries)
        return Recipe(replays, version.result, [*sources], [*temporaries.items()], seconds, peak)

    def _operand(self, argument: Any, replay: Replay) -> Any:
        if not isinstance(argument, Tensor):
            if type(argument) is list and argument and type(argument[0]) is not int:
                return [self._operand(item, replay) for item in argument]
            return argument
        key = torch_private.storage_key(argument)
        if not key or argument.is_nested or argument.is_conj() or argument.is_neg():
            raise _NotRepeatable
        if argument.device != self.storages.device:
            if argument.dim():
                raise _NotRepeatable
            return argument.clone()
        version = self._version(argument, key, replay)
        replay.operands.append(version)
        shape, strides = argument.shape, argument.stride()
        return Operand(version, argument.dtype, argument.storage_offset(), shape, strides)

    def _version(self, tensor: Tensor, key: int, replay: Replay) -> Version:
        """Return the version of a tensor's storage, or of a copy if that might change unseen."""
        storages = self.storages
        if (record := storages.records.get(key)) is not None:
            if (version := self.versions.get(record)) is not None:
                return version
            if not storages.may_change_unseen(record):
                return self.versions.setdefault(record, Version(record))
            if record.is_virtual or record.nbytes > _largest_copy(replay.nbytes):
                raise _NotRepeatable
        elif (version := self._small.get(key)) is not None:
            return version
        storage = storage_of(tensor)  # the tensor would hold its autograd graph alive
        if record is None and storage.nbytes() >= storages.smallest:
            raise _NotRepeatable
        # Nothing tells who made a small tensor, but no loader's buffer requires a gradient.
        if record or not tensor.requires_grad or storage in storages.exposed:
            try:
                return self._small_version(storage_of(bytes_in(storage).clone()))
            except torch.OutOfMemoryError:
                raise _NotRepeatable from None
        return self._small_version(storage)

    def _small_version(self, storage: UntypedStorage) -> Version:
        version = self._small[torch_private.key_of(storage)] = Version(None, storage)
        return version


def compares_bits(call: OpCall) -> bool:
    """A max pool with strides of one finds peaks, as in `heat == max_pool2d(heat, 3, 1, 1)`."""
    name = call.info.name
    if name.startswith("max_pool") and "backward" not in name:
        return len(call.args) > 2 and set(call.args[2]) == {1}
    return name in _COMPARING


def _largest_copy(result: int) -> int:
    """Return the size up to which an operand that might change unseen is copied.

    Above 1 MiB a copy, which can never move, would pin one of the allocator's large segments.
    """
    return min(MIB, result // 16)


class _NotRepeatable(Exception):
    pass


def run_recipe(recipe: Recipe, run: Callable[[Replay, list[Any]], Any]) -> UntypedStorage:
    """Return a new storage with the recipe's result. `run` calls each op on its arguments."""
    memory: dict[Version, Any] = {
        source: source.record.storage() if source.record else source.small
        for source in recipe.sources
    }
    last = {operand: replay for replay in recipe.replays for operand in replay.operands}
    for replay in recipe.replays[:-1]:
        results = _run(replay, memory, run)
        for version, maker in recipe.temporaries:
            if maker is replay:
                memory[version] = results[version.result]
            elif last[version] is replay:
                del memory[version]
        del results
    return _run(recipe.replays[-1], memory, run)[recipe.result]


def _run(replay: Replay, memory: dict[Version, Any], run: Callable[..., Any]) -> list[Any]:
    """Return the storage of each result."""
    args = [a if type(a) in CONSTANTS else _tensor(a, memory) for a in replay.args]
    with replay.flags() if replay.flags else nullcontext():
        returned = run(replay, args)
    results = (returned,) if isinstance(returned, Tensor) else returned
    return [None if result is None else storage_of(result) for result in results]


def _tensor(argument: Any, memory: dict[Version, Any]) -> Any:
    if type(argument) is Operand:
        return torch_private.tensor_on(memory[argument.version], *argument[1:])
    if type(argument) is list and argument and type(argument[0]) is not int:
        return [_tensor(item, memory) for item in argument]
    return argument


def _peak(replays: list[Replay], temporaries: Iterable[Version]) -> int:
    if len(replays) < 3:
        return sum([replay.nbytes for replay in replays])
    last = {operand: replay for replay in replays for operand in replay.operands}
    alive = peak = 0
    for replay in replays:
        alive += replay.nbytes
        peak = max(peak, alive)
        reused = replay.operands[0] if replay.info.in_place else None
        alive -= sum([v.nbytes for v in temporaries if last[v] is replay and v is not reused])
    return peak


@cache
def is_replayable(info: OpInfo) -> bool:
    """Return whether the op gives the same values at every call, up to rounding."""
    if info.op.namespace != "aten" or info.is_random or "backward" in info.name:
        return False
    if info.written and not info.is_norm and not (info.in_place and info.is_pointwise):
        return False
    in_a_family = any(family in info.name for family in _REPEATABLE_FAMILIES)
    return info.is_pointwise or info.name in _REPEATABLE or in_a_family
