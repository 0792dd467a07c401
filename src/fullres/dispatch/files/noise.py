"""Random numbers for a tensor that is still in its file, which are drawn again when they are read.

The generator runs through them once, so the random stream is plain PyTorch's. Only its states along
the way are kept.
"""

from functools import cache
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...ir.box import Box, Shape, axis_order, ceil_div, dense_strides, extent
from ...ir.node import Node
from ...memory.file_data import FileData
from ...ops.primitives.movement import permute
from ...ops.registry import Layout
from ..pytorch import torch_private

_METHODS = {
    "randn_like": "normal_",
    "rand_like": "uniform_",
    "normal": "normal_",
    "uniform": "uniform_",
}
_QUANTUM = 16  # A CPU makes normal numbers so many at a time.
_SHORTEST_RUN, _MOST_RUNS = 1 << 18, 1024  # A state takes 5 KB.


class _Draw(NamedTuple):
    method: str
    arguments: tuple[Any, ...]
    dtype: torch.dtype
    is_contiguous: bool  # The kernel takes another path through any other tensor.

    def next(self, count: int, generator: torch.Generator) -> Tensor:
        step = 1 if self.is_contiguous else 2
        values = torch.empty(count * step, dtype=self.dtype, device="cpu")[::step]
        return getattr(values, self.method)(*self.arguments, generator=generator)


def noise(name: str, arguments: tuple[Any, ...], layout: Layout, generator: Any) -> Node | None:
    """Return what the op would draw into that layout, or None if it must be drawn whole."""
    count, order = prod(layout.shape), axis_order(layout.strides)
    if name not in _METHODS or layout.dtype not in (torch.float32, torch.float64):
        return None
    is_contiguous = torch.empty_strided(layout.shape, layout.strides, device="meta").is_contiguous()
    draw = _Draw(_METHODS[name], arguments, layout.dtype, is_contiguous)
    if count < 2 * _SHORTEST_RUN or not _is_same_in_runs(draw, count % _QUANTUM):
        return None
    shape = tuple([layout.shape[axis] for axis in order])
    node = Node(shape, layout.dtype)
    node.data = FileData(NoiseSource(shape, draw, generator or torch.default_generator))
    return permute(node, [order.index(axis) for axis in range(len(order))])


@cache
def _is_same_in_runs(draw: _Draw, remainder: int) -> bool:
    """Probe whether two runs give the numbers and the state that one call gives."""
    one, two = torch.Generator().manual_seed(0), torch.Generator().manual_seed(0)
    count = next(n for n in range(4 * _QUANTUM + remainder, 999, _QUANTUM) if n % 3 == 0)
    whole = torch.empty(count, dtype=draw.dtype, device="cpu")
    shown = whole if draw.is_contiguous else whole.view(-1, 3).T
    getattr(shown, draw.method)(*draw.arguments, generator=one)
    runs = torch.cat([draw.next(2 * _QUANTUM, two), draw.next(count - 2 * _QUANTUM, two)])
    return torch.equal(whole, runs) and torch.equal(one.get_state(), two.get_state())


class NoiseSource:
    """An array in C order, drawn in runs. The last run also takes the remainder."""

    def __init__(self, shape: Shape, draw: _Draw, generator: torch.Generator) -> None:
        self.shape, self.draw, count = shape, draw, prod(shape)
        self.dtype = np.dtype(str(draw.dtype).removeprefix("torch."))
        self.run = max(_SHORTEST_RUN, ceil_div(count, _MOST_RUNS * _QUANTUM) * _QUANTUM)
        self.lengths = [self.run] * (count // self.run - 1) + [self.run + count % self.run]
        strides = dense_strides(shape)
        # A chunk is a few runs long, since it begins and ends in the middle of one.
        self.chunks: Shape | None = tuple(
            [max(1, min(n, 2 * self.run // stride)) for n, stride in zip(shape, strides)]
        )
        # One array, since small ones between the runs would keep their memory from being reused.
        self.states = np.empty((len(self.lengths), len(generator.get_state())), np.uint8)
        for state, length in zip(self.states, self.lengths):
            torch.from_numpy(state).copy_(generator.get_state())
            draw.next(length, generator)

    def read(self, box: Box) -> NDArray[Any]:
        strides, generator = dense_strides(self.shape), torch.Generator()
        start = sum([lo * stride for (lo, _), stride in zip(box, strides)])
        end = sum([(hi - 1) * stride for (_, hi), stride in zip(box, strides)])
        first, last = (min(at // self.run, len(self.lengths) - 1) for at in (start, end))
        with torch_private.below_the_mode():
            generator.set_state(torch.from_numpy(self.states[first]))
            runs = torch.cat([self.draw.next(n, generator) for n in self.lengths[first : last + 1]])
            part = runs.as_strided(extent(box), strides, start - first * self.run)
            values = np.empty(extent(box), self.dtype)
            torch.from_numpy(values).copy_(part)
        return values
