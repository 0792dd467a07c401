"""Calls an op's kernel with the least work on the host, if nothing else is needed.

Most ops of a planned step and of an optimiser come this way, and the GPU waits if it takes long.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...memory.oom import is_oom, is_pinning_refused
from ..calls.op_info import CONSTANTS, OpCall, OpInfo
from ..pytorch import torch_private
from ..storage.table import TRACKED
from .base import NOT_RUN
from .gpu import GpuPolicy

_STRIDED, _key_of = torch.strided, torch_private.strided_storage_key


class DirectCalls:
    """Owns the room that results may still take, and calls `on_overflow` when that is gone."""

    def __init__(self, policy: GpuPolicy, on_overflow: Callable[[], None]) -> None:
        self.policy, self.evictor, self._on_overflow = policy, policy.evictor, on_overflow
        self.storages, self.pool, self.credit = policy.storages, policy.pool, 0
        self._read_stream, self._stream = torch_private.stream_reader(policy.device), object()

    def call(self, info: OpInfo, args: Any, kwargs: Any, activation: bool | None = None) -> Any:
        """Return the kernel's results, or `NOT_RUN`. A trace can say if they are `activation`s."""
        storages = self.storages
        if not info.is_simple or (kwargs and kwargs.get("device") is not None):
            if not info.is_foreach or storages.virtual_bytes or self._guards_values():
                return NOT_RUN
        elif storages.virtual_bytes and not self._are_resident(args):
            return NOT_RUN
        if self.policy.under_pressure and self._read_stream() != self._stream:
            self.follow_stream()
        try:
            if info.written and not self._prepare_write(info, args, kwargs):
                return NOT_RUN
            returned = info.kernel(*args, **kwargs)
        except RuntimeError as error:
            if info.is_retryable and (is_oom(error) or is_pinning_refused(error)):
                return NOT_RUN
            raise
        if info.in_place:
            return returned
        kind = type(returned)
        for tensor in returned if kind is tuple or kind is list else (returned,):
            if type(tensor) is not Tensor:
                continue
            if tensor.layout is not _STRIDED or tensor.is_nested:
                storages.escape_parts(tensor)
            elif (
                nbytes := tensor.nbytes
            ) >= storages.smallest and tensor.device == storages.device:
                if activation is None:
                    activation = OpCall(info, args, kwargs).locate(storages).makes_activation()
                record = storages.add_result(tensor, nbytes, activation)
                self.credit -= nbytes  # Nothing but results takes room, so this is a lower bound.
                if self.credit < 0:
                    self.credit = self.pool.room + self.pool.overdraft
                if self.credit < 0:
                    self._on_overflow()
                    with storages.locked([record]):
                        self.pool.make_room(0)
        return returned

    def follow_stream(self) -> None:
        """Chain the program's streams, as copies beside the kernels require."""
        if (stream := self._read_stream()) != self._stream or not self.policy.under_pressure:
            self._stream = stream
            self.policy.enter_pressure()

    def _are_resident(self, args: Any) -> bool:
        records = self.storages.records
        for argument in args:
            if (kind := type(argument)) in CONSTANTS:
                continue
            if kind is list or kind is tuple:
                if argument and type(argument[0]) is not int and not self._are_resident(argument):
                    return False
            elif kind is Tensor or isinstance(argument, Tensor):
                if argument.layout is not _STRIDED:
                    return False
                if (record := records.get(_key_of(argument))) is not None and record.is_virtual:
                    return False
        return True

    def _prepare_write(self, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> bool:
        if self._guards_values():
            targets, storages = info.targets(args, kwargs), self.storages
            if storages.loans and any(r and r.borrows for r in map(storages.find, targets)):
                return False
            self.evictor.before_write(targets)
        if info.is_norm and args[5]:  # It must run out of memory before it writes its statistics.
            self.pool.reserve(args[0].nbytes, TRACKED)
        return True

    def _guards_values(self) -> bool:
        """Return whether a recipe, a copy or a node may depend on the values of any tensor."""
        evictor = self.evictor
        return bool(evictor.swapper.d2h_copies or evictor.log.is_active or self.storages.loans)
