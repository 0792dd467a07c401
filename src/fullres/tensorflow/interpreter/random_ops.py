"""Finds the key and the counter of a large draw, so that its pieces have TensorFlow's values.

TensorFlow's generator is Philox, whose numbers depend on a key and a counter alone. So any piece
can be made anywhere. A stateful op moves its counter on by 256 for each number that it draws.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_128_intdigest

from ...devices.registry import HOST
from ...diagnostics.warn import WarnOnce
from ...dispatch.front_end import past_the_engine
from ..core.attributes import TORCH_TYPES
from ..core.kernel import Kernel
from ..core.tf_private import tf
from ..core.values import Value
from .drawn import PHILOX, Drawn, Numbers, most_at_once, piece_length
from .placement import Placement

STATELESS_TWINS = {
    "RandomUniform": "StatelessRandomUniformV2",
    "RandomStandardNormal": "StatelessRandomNormalV2",
}
DRAWS = {*STATELESS_TWINS, *STATELESS_TWINS.values()}
_DEFAULT = 3  # an algorithm, which is Philox outside XLA
_STRIDE = 256
_SAMPLE = 16  # numbers, by which a stream is recognised
_REMEMBERED = 1024  # streams
_LOST = (
    "A seeded random tensor is too large to draw at once, and its op has also run outside the "
    "budget. Its numbers are as random as before, but differ from those of a run without fullres."
)

Draw = Callable[[Value], Value]  # It runs the op itself, for a shape.


@dataclass
class _Stream:
    drawn: int = 0  # by the program
    skipped: int = 0  # of those, without the op's own counter having moved


class RandomStreams:
    """Counts the numbers that each stateful op has drawn."""

    def __init__(self) -> None:
        self._streams: dict[Any, _Stream] = {}
        self._is_like_xla: dict[Any, bool] = {}
        self._lost = WarnOnce(_LOST)

    def draw(
        self, placement: Placement, kernel: Kernel, inputs: Sequence[Value], own: Draw,
        is_compiled: bool = False,
    ) -> list[Any] | None:  # fmt: skip
        """Return the result of one of `DRAWS`, or None if the op itself is to draw it."""
        shape = inputs[0].array().tolist()
        count, itemsize = prod(shape), TORCH_TYPES[kernel.attrs["dtype"]].itemsize
        is_large = count * itemsize > (
            placement.large if placement.on_gpu else most_at_once(placement)
        )
        is_stateful = kernel.type in STATELESS_TWINS
        if count <= 0 or not (is_large or self.has_skipped(kernel)):
            if is_stateful:
                self.note(kernel, count)
            return None

        def sample(*sizes: int) -> Value:
            return own(Value.of_array(sizes, inputs[0].dtype))

        step = piece_length(placement, itemsize)
        if not is_stateful:
            numbers = self._of_inputs(kernel, inputs, sample if is_compiled else None)
        elif is_compiled or not is_seeded(kernel):  # XLA ignores seeds.
            numbers = _of_sample(kernel, sample(_SAMPLE))
        else:
            # The program may call an eager op's kernel again, past this object.
            skips = placement.on_gpu and bool(kernel.name)
            numbers = self._of_stream(kernel, sample, count, None if skips else step)
        if numbers is None:
            return None
        drawn = Drawn(numbers, tuple(shape), kernel)
        return [drawn if placement.on_gpu and kernel.name else drawn.value(placement)]

    def note(self, kernel: Kernel, count: int) -> _Stream:
        """Count a draw of the op's own."""
        key = _stream_of(kernel)
        stream = self._streams[key] = self._streams.pop(key, _Stream())
        stream.drawn += count
        if len(self._streams) > _REMEMBERED:
            del self._streams[next(iter(self._streams))]
        return stream

    def has_skipped(self, kernel: Kernel) -> bool:
        """Return whether the op itself would repeat numbers that have been drawn in its stead."""
        stream = self._streams.get(_stream_of(kernel))
        return stream is not None and stream.skipped != 0

    def forget(self, kernel: Kernel) -> None:
        self._streams.pop(_stream_of(kernel), None)

    def _of_inputs(
        self, kernel: Kernel, inputs: Sequence[Value], compiled: Callable[..., Value] | None
    ) -> Numbers | None:
        algorithm, counter = int(inputs[3].array()), inputs[2].array()
        if algorithm not in (PHILOX, _DEFAULT) or counter.size < 2:
            return None
        key, start = int(inputs[1].array()[0]), int(counter[1]) << 64 | int(counter[0])
        numbers = Numbers(kernel.type, kernel.attrs["dtype"], key, start, bool(compiled))
        if compiled is None:
            return numbers
        # How XLA turns words into numbers differs between releases, so each kind is tried once.
        rank = inputs[0].shape[0]
        if (kind := (kernel.type, numbers.dtype, algorithm, rank)) not in self._is_like_xla:
            theirs = compiled(*[2] * (rank - 1), _SAMPLE + 1).array().ravel()
            with past_the_engine():
                ours = numbers.by_pytorch(0, theirs.size, 4 * theirs.size, HOST)
                ulp = torch.finfo(ours.dtype).eps * ("Normal" in kernel.type)
                error = np.abs(np.array(ours.tolist()) - theirs.astype(float))
            self._is_like_xla[kind] = bool(error.max() <= 256 * ulp)
        return numbers if self._is_like_xla[kind] else None

    def _of_stream(
        self, kernel: Kernel, sample: Callable[[int], Value], count: int, step: int | None
    ) -> Numbers:
        """With a `step`, move the op's own counter past all the numbers, that many at a time."""
        seed, seed2 = (kernel.attrs[name] % 2**64 for name in ("seed", "seed2"))
        size, stream = min(_SAMPLE, count), self.note(kernel, 0)
        first = sample(size)

        def at(drawn: int) -> Numbers:
            twin, dtype = STATELESS_TWINS[kernel.type], kernel.attrs["dtype"]
            return Numbers(twin, dtype, seed, seed2 << 64 | _STRIDE * drawn)

        def continues(drawn: int) -> bool:
            return np.array_equal(at(drawn).by_tensorflow(0, size).array(), first.array())

        if continues(stream.drawn - stream.skipped):
            numbers = at(stream.drawn)
        elif continues(0):  # Setting the global seed begins the stream again.
            numbers, stream.drawn, stream.skipped = at(0), 0, 0
        else:
            self._lost.give()
            numbers = _of_sample(kernel, first)
        stream.drawn += count
        if step is None:
            stream.skipped += count - size
        else:
            for start in range(size, count, step):
                sample(min(step, count - start))
        return numbers


def _of_sample(kernel: Kernel, sample: Value) -> Numbers:
    """Return numbers that are as random as the op's own, and as repeatable."""
    digest = xxh3_128_intdigest(sample.array().tobytes())
    twin, dtype = STATELESS_TWINS[kernel.type], kernel.attrs["dtype"]
    return Numbers(twin, dtype, digest % 2**64, digest >> 64 << 64)


def _stream_of(kernel: Kernel) -> tuple[Any, ...]:
    return kernel.name, kernel.type, *map(kernel.attrs.get, ("seed", "seed2", "dtype"))


def is_seeded(kernel: Kernel) -> bool:
    return kernel.type in STATELESS_TWINS and bool(kernel.attrs["seed"] or kernel.attrs["seed2"])


def flat_shape(count: int, dtype: Any = tf.int32) -> Value:
    return Value.of_array([count], dtype)
