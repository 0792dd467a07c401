"""Makes the numbers of a large draw, in pieces that fit the budget.

Dropout only asks which of its uniform numbers reach a rate. So on a GPU a draw waits for its first
reader, and that question is answered from the generator's words, without the numbers.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...devices.registry import is_host
from ...diagnostics.source_location import standing_at
from ...dispatch.front_end import take_over
from ...ir.box import ceil_div
from ..core import op_types, tf_private
from ..core.attributes import TORCH_TYPES
from ..core.kernel import Kernel
from ..core.tf_private import tf
from ..core.values import Value
from ..ops import philox
from .placement import Placement

PHILOX = 1  # the number of that algorithm


class Numbers(NamedTuple):
    """All the numbers from one counter on."""

    op_type: str  # a stateless one
    dtype: int
    key: int
    counter: int
    like_xla: bool = False

    def by_tensorflow(self, start: int, count: int) -> Value:
        return self._execute(self.op_type, self.dtype, start, count)

    def by_pytorch(
        self, start: int, count: int, step: int, device: torch.device, rate: float | None = None
    ) -> Tensor:
        """Return `count` numbers from the `start`-th on, or which of them reach a `rate`.

        It works on `step` of them at a time.
        """
        each, dtype = self._per_counter, TORCH_TYPES[self.dtype]
        kind = dtype if rate is None else torch.bool
        out = torch.empty(ceil_div(count, each), each, dtype=kind, device=device)
        convert: Any = philox.uniform if "Uniform" in self.op_type else philox.normal
        if rate is not None:
            convert = partial(philox.at_least, rate, dtype)
        for i, rows in enumerate(out.split(ceil_div(step, each))):
            convert(self._words(start + i * step, len(rows), device), rows, self.like_xla)
        return out.view(-1)[:count]

    def _words(self, start: int, counters: int, device: torch.device) -> list[Tensor]:
        if not is_host(device):
            return philox.lanes(self.key, self._counter_at(start), counters, device)
        op_type, dtype = "StatelessRandomUniformFullIntV2", tf.int32.as_datatype_enum
        return [*self._execute(op_type, dtype, start, 4 * counters).host_tensor().view(-1, 4).T]

    @property
    def _per_counter(self) -> int:
        return 2 if TORCH_TYPES[self.dtype].itemsize == 8 else 4

    def _counter_at(self, start: int) -> int:
        return (self.counter + start // self._per_counter) % 2**128

    def _execute(self, op_type: str, dtype: int, start: int, count: int) -> Value:
        high, low = divmod(self._counter_at(start), 2**64)
        state = [Value.of_array(numbers, tf.uint64) for numbers in ([self.key], [low, high])]
        inputs = [Value.of_array([count], tf.int32), *state, Value.of_array(PHILOX, tf.int32)]
        attrs = "dtype", dtype, "Tshape", tf.int32.as_datatype_enum
        return Value.of_eager(tf_private.execute(op_type, [v.eager() for v in inputs], attrs, 1)[0])


@dataclass(eq=False)
class Drawn:
    """Stands for the result of a random op."""

    numbers: Numbers
    shape: tuple[int, ...]
    kernel: Kernel
    _value: Value | None = None

    def value(self, placement: Placement) -> Value:
        self._value = self._value or self._make(placement, None)
        return self._value

    def _make(self, placement: Placement, rate: float | None) -> Value:
        count, engine = prod(self.shape), placement.engine
        itemsize = TORCH_TYPES[self.numbers.dtype].itemsize
        nbytes, step = count * (itemsize if rate is None else 1), piece_length(placement, itemsize)
        is_untiled = placement.on_gpu and not engine.forced and nbytes <= engine.pool.limit // 8
        size = count if is_untiled else step
        with standing_at(self.kernel.location):
            pieces = [
                self._piece(placement, start, min(size, count - start), step, rate)
                for start in range(0, count, size)
            ]
            return Value.of_tensor(
                (torch.cat(pieces) if pieces[1:] else pieces[0]).view(self.shape)
            )

    def _piece(
        self, placement: Placement, start: int, count: int, step: int, rate: float | None
    ) -> Tensor:
        numbers, itemsize = self.numbers, TORCH_TYPES[self.numbers.dtype].itemsize
        with placement.session.working(self.kernel.type) as engine:
            if placement.on_gpu or numbers.like_xla:
                workspace = philox.WORKSPACE * min(step, count) * max(itemsize, 4)
                engine.pool.make_room(count * (itemsize if rate is None else 1) + workspace)
                make = partial(numbers.by_pytorch, start, count, step, engine.device, rate)
                return take_over(engine, engine.pool.retrying(make), activation=True, can_free=True)
            engine.pool.make_room(2 * count * itemsize)
        return placement.tensor_of(numbers.by_tensorflow(start, count))

    def fold(self, placement: Placement, kernel: Kernel, inputs: Sequence[Any]) -> list[Any] | None:
        """Return the results of an op that needs no numbers of this draw, or else None."""
        other = inputs[-1]
        if inputs[0] is not self or type(other) is not Value or other.shape or other.in_engine:
            return None
        if kernel.type in op_types.NEUTRALS and other.array() == op_types.NEUTRALS[kernel.type]:
            return [self]
        is_uniform = "Uniform" in self.numbers.op_type and other.nbytes <= 4
        if kernel.type == "GreaterEqual" and is_uniform and 0 < float(other.array()) < 0.999:
            return [self._make(placement, float(other.array()))]
        return None


def piece_length(placement: Placement, itemsize: int) -> int:
    """Return how many numbers are made at a time. It is a multiple of four."""
    return max(16, most_at_once(placement) // max(itemsize, 4) // 16 * 4)


def most_at_once(placement: Placement) -> int:
    """Return the bytes up to which TensorFlow may draw a tensor in one piece on a CPU's budget."""
    engine = placement.engine
    return 4 * placement.large if engine.forced else engine.pool.limit // 16
