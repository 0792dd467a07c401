"""The policy for a CPU: once memory is short, every large op runs in tiles that stay in cache."""

from typing import Any

from ...devices.base import Backend
from ...memory.oom import is_oom
from ..calls.meta import Prediction, predict
from ..calls.op_info import OpCall
from ..execute.eager import run_eagerly
from ..pytorch import torch_private
from ..storage.materialize import Materializer
from ..storage.table import TRACKED
from .base import NOT_RUN, Policy


class CpuPolicy(Policy):
    """With `forced`, on any device, large ops run in tiles even if they would fit."""

    def __init__(self, backend: Backend, materializer: Materializer, large: int, forced: bool):
        super().__init__(backend, materializer, large)
        self.forced = forced
        if forced:
            self.enter_pressure()
        self.threshold = self.pool.limit // 8  # up to here, an untiled tensor is no burden
        self._plain_peak = 0

    def try_eagerly(self, call: OpCall, backward_pass: int) -> Any:
        if not call.virtual and self._is_easy(call):
            try:
                return run_eagerly(self.storages, call)
            except RuntimeError as error:  # the allocator's cap has the last word
                if not call.info.is_retryable or not is_oom(error):
                    raise
                self.enter_pressure()
        self._plain_peak = max(self._plain_peak, self.storages.nbytes + self.storages.virtual_bytes)
        return NOT_RUN

    def prefers_tiles(self, call: OpCall, prediction: Prediction) -> bool:
        info, virtual = call.info, call.virtual
        burden = prediction.need + sum(record.nbytes for record in virtual)
        if self.forced:
            return bool(virtual) or prediction.nbytes >= self.large or self._reads_large(call)
        if info.last_resort or info.is_rng:
            return burden > 2 * self.threshold
        if virtual and torch_private.backward_pass() >= 0:
            return True
        if info.is_pointwise and prediction.nbytes <= self.threshold:
            # An optimiser's arithmetic gains nothing from tiles, and its state should stay put.
            grows = prediction.nbytes > max((record.nbytes for record in call.records), default=0)
            plain = not any(r.activation or r.nbytes > self.threshold for r in virtual)
            if plain and not (grows and prediction.nbytes >= self.large):
                return False
        large_input = any(record.nbytes >= self.large for record in virtual)
        return large_input or prediction.nbytes >= self.large or burden > self.threshold

    def end_backward(self, backward_pass: int) -> None:
        # Plain kernels need workspaces too, and a step that only just fits would flip to and fro.
        tight = 3 * self._plain_peak > 2 * (self.pool.limit - self.pool.untracked)
        self._plain_peak = 0
        if self.under_pressure and not (tight or self.forced):
            self.leave_pressure()

    def _is_easy(self, call: OpCall) -> bool:
        """Return whether a call on resident tensors should just run."""
        if call.device != self.device:
            return True
        need = _quick_need(call)
        if need is None or (self.under_pressure and need >= self.large):
            need = predict(call).need
        if self.forced and call.info.rule is not None and self._reads_large(call):
            return False
        suits = not self.under_pressure or need < self.large or call.info.is_foreach
        if suits and self._fits(need):
            return True
        if need >= TRACKED:
            self.enter_pressure()
        return False

    def _fits(self, need: int) -> bool:
        need += need // 4  # an untiled tensor's workspace is large, and only estimated
        if self.pool.has_room(need):
            return True
        if self.under_pressure or need > self.pool.room:
            return False
        self.pool.measure()  # the allocator may just be holding freed memory
        return need <= self.pool.room

    def _reads_large(self, call: OpCall) -> bool:
        return not call.info.in_place and any(r.nbytes >= self.large for r in call.records)


def _quick_need(call: OpCall) -> int | None:
    """Return a bound for the commonest ops, which costs less than a prediction."""
    info, tensors = call.info, call.tensors
    if not info.is_pointwise or not tensors:
        return None
    if info.in_place:
        return 0
    shape = tensors[0].shape
    for tensor in tensors[1:]:
        if tensor.shape != shape and tensor.dim():
            return None
    count = shape.numel()
    return 16 * count if count < TRACKED else None
