"""Draws a large random tensor in pieces that can spill, with the values of one whole draw.

TensorFlow's generator is Philox, whose numbers depend on a key and a counter alone. So a stateless
kernel can give any piece. A stateful op moves its counter on by 256 for each number that it draws.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np
import torch

from ...diagnostics.source_location import standing_at
from ...diagnostics.warn import WarnOnce
from ..core import tf_private
from ..core.attributes import TORCH_TYPES
from ..core.kernel import Kernel
from ..core.tf_private import tf
from ..core.values import Value
from .placement import Placement

STATELESS_TWINS = {
    "RandomUniform": "StatelessRandomUniformV2",
    "RandomStandardNormal": "StatelessRandomNormalV2",
}
DRAWS = {*STATELESS_TWINS, *STATELESS_TWINS.values()}
_PHILOX, _DEFAULT = 1, 3  # algorithms, which are the same on a CPU
_STRIDE = 256
_REMEMBERED = 1024  # streams
_LOST = (
    "A seeded random tensor is too large to draw at once, and its op has also run outside the "
    "budget. Its numbers are as random as before, but differ from those of a plain run."
)

Draw = Callable[[Value], Value]  # It runs the op itself, for a shape.


class RandomStreams:
    """Counts the numbers that each stateful op has drawn."""

    def __init__(self) -> None:
        self._drawn: dict[Any, int] = {}
        self._lost = WarnOnce(_LOST)

    def draw(
        self, placement: Placement, kernel: Kernel, inputs: Sequence[Value], whole: Draw
    ) -> list[Value] | None:
        """Return the result of one of `DRAWS`, or None if it is small enough for one call."""
        shape, attrs = inputs[0].array().tolist(), kernel.attrs
        count, itemsize = prod(shape), TORCH_TYPES[attrs["dtype"]].itemsize
        before = self.note(kernel, count) if kernel.type in STATELESS_TWINS else 0
        engine = placement.engine
        most = 4 * placement.large if engine.forced else engine.pool.limit // 16
        if count * itemsize <= most or not (engine.backend.is_host or engine.forced):
            return None
        if kernel.type in STATELESS_TWINS:
            piece = self._of_stream(kernel, before, lambda n: whole(flat_shape(n, inputs[0].dtype)))
        elif inputs[3].array() in (_PHILOX, _DEFAULT):
            low, high = map(int, inputs[2].array()[:2])
            key = int(inputs[1].array()[0])
            piece = _of_counter(kernel.type, attrs["dtype"], key, high << 64 | low)
        else:
            return None
        step, pieces = most // itemsize // 16 * 4, []
        with standing_at(kernel.location):
            for start in range(0, count, step):
                with placement.session.working(kernel.type):
                    engine.pool.make_room(2 * step * itemsize)
                pieces.append(placement.tensor_of(piece(start, min(step, count - start))))
            return [Value.of_tensor(torch.cat(pieces).view(shape))]

    def note(self, kernel: Kernel, count: int) -> int:
        """Count a draw, and return how many numbers the op had drawn before."""
        key = _stream_of(kernel)
        self._drawn[key] = count + (before := self._drawn.pop(key, 0))
        if len(self._drawn) > _REMEMBERED:
            del self._drawn[next(iter(self._drawn))]
        return before

    def forget(self, kernel: Kernel) -> None:
        self._drawn.pop(_stream_of(kernel), None)

    def _of_stream(
        self, kernel: Kernel, before: int, draw: Callable[[int], Value]
    ) -> Callable[[int, int], Value]:
        seed, seed2 = (kernel.attrs[name] % 2**64 for name in ("seed", "seed2"))
        twin, dtype = STATELESS_TWINS[kernel.type], kernel.attrs["dtype"]
        # Setting the global seed begins the stream again.
        guesses = [_of_counter(twin, dtype, seed, seed2 << 64 | _STRIDE * n) for n in (before, 0)]
        found: list[Callable[[int, int], Value]] = []

        def piece(start: int, count: int) -> Value:
            own = draw(count)  # This moves the op's counter as one whole draw would.
            if not start and is_seeded(kernel):
                found.extend(g for g in guesses if np.array_equal(g(0, count).array(), own.array()))
                if not found:
                    self._lost.give()
            return found[0](start, count) if found else own

        return piece


def _stream_of(kernel: Kernel) -> tuple[Any, ...]:
    return kernel.name, kernel.type, *map(kernel.attrs.get, ("seed", "seed2", "dtype"))


def is_seeded(kernel: Kernel) -> bool:
    return kernel.type in STATELESS_TWINS and bool(kernel.attrs["seed"] or kernel.attrs["seed2"])


def flat_shape(count: int, dtype: Any = tf.int32) -> Value:
    return Value.of_array([count], dtype)


def _of_counter(op_type: str, dtype: int, key: int, counter: int) -> Callable[[int, int], Value]:
    """Return what gives `count` numbers from the `start`-th on, which is a multiple of four."""
    per_counter = 2 if TORCH_TYPES[dtype].itemsize == 8 else 4

    def piece(start: int, count: int) -> Value:
        high, low = divmod((counter + start // per_counter) % 2**128, 2**64)
        state = [Value.of_array(numbers, tf.uint64) for numbers in ([key], [low, high])]
        inputs = [flat_shape(count), *state, Value.of_array(_PHILOX, tf.int32)]
        attrs = "dtype", dtype, "Tshape", tf.int32.as_datatype_enum
        return Value.of_eager(tf_private.execute(op_type, [v.eager() for v in inputs], attrs, 1)[0])

    return piece
