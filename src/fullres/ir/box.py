"""Intervals, boxes and grids: which part of a tensor is meant."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod

Shape = tuple[int, ...]
Interval = tuple[int, int]  # half open
Box = tuple[Interval, ...]
Index = tuple[int, ...]


def whole(shape: Sequence[int]) -> Box:
    return tuple([(0, n) for n in shape])


def extent(box: Box) -> Shape:
    return tuple([hi - lo for lo, hi in box])


def volume(box: Box) -> int:
    return prod([hi - lo for lo, hi in box])


def overlap(a: Box, b: Box) -> Box:
    """Return the common part of two boxes that are known to meet."""
    return tuple([(max(p, r), min(q, s)) for (p, q), (r, s) in zip(a, b)])


def relative(box: Box, outer: Box) -> Box:
    """Return `box` in the coordinates of a tile that holds `outer`."""
    return tuple([(lo - start, hi - start) for (lo, hi), (start, _) in zip(box, outer)])


def slices(box: Box) -> tuple[slice, ...]:
    return tuple([slice(lo, hi) for lo, hi in box])


def chunk_boxes(shape: Sequence[int], chunks: Sequence[int]) -> list[Box]:
    """Return boxes of the size `chunks` that cover a shape, in C order. The last may be smaller."""
    axes = [[(lo, min(lo + c, n)) for lo in range(0, n, c)] for n, c in zip(shape, chunks)]
    return list(product(*axes))


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def axis_order(strides: Sequence[int]) -> tuple[int, ...]:
    """Return the axes from the outermost in memory to the innermost."""
    return tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> Shape:
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Return whether the elements fill a range of memory, in any order of axes, once each."""
    step = 1
    for stride, n in sorted(zip(strides, shape)):
        if n != 1:
            if stride != step:
                return False
            step *= n
    return True


def channels_last(rank: int) -> tuple[int, ...]:
    """Return the order in which to split an image or a volume: batch, space, channels."""
    return (0, *range(2, rank), 1) if rank in (4, 5) else tuple(range(rank))


class Grid:
    """A shape cut into `parts[axis]` nearly equal intervals along each axis.

    Sizes differ by one at most, so kernels see few distinct shapes, and a grid with twice the
    parts nests in this one.
    """

    __slots__ = ("parts", "shape")

    def __init__(self, shape: Shape, parts: Shape) -> None:
        self.shape, self.parts = shape, parts

    @classmethod
    def of_size(
        cls, shape: Shape, elements: int, order: Sequence[int], start: Shape = ()
    ) -> "Grid":
        """Halve the axes, in `order`, until no box has more than `elements`.

        It begins with the parts in `start`, in which the result then nests.
        """
        parts = list(start or [1] * len(shape))
        for axis in order:
            while parts[axis] < shape[axis] and prod(map(ceil_div, shape, parts)) > elements:
                parts[axis] = min(shape[axis], 2 * parts[axis])
        return cls(shape, tuple(parts))

    def __len__(self) -> int:
        return prod(self.parts)

    def box(self, index: Index) -> Box:
        return tuple(
            [(i * n // p, (i + 1) * n // p) for i, n, p in zip(index, self.shape, self.parts)]
        )

    def indices(self, order: Sequence[int] | None = None) -> Iterator[Index]:
        """Yield every index, with `order[0]` as the slowest axis."""
        if order is None:
            return product(*map(range, self.parts))
        places = [order.index(axis) for axis in range(len(order))]
        turns = product(*[range(self.parts[axis]) for axis in order])
        return (tuple([turn[place] for place in places]) for turn in turns)

    def spans(self, box: Box) -> list[range]:
        """Return, for each axis, the parts that `box` touches."""
        return [
            range(((lo + 1) * p - 1) // n, (hi * p - 1) // n + 1)
            for (lo, hi), n, p in zip(box, self.shape, self.parts)
        ]

    def touching(self, box: Box) -> Iterator[Index]:
        return product(*self.spans(box))

    def cover(self, box: Box) -> Box:
        """Return the union of the grid's boxes that `box` touches."""
        spans = zip(self.spans(box), self.shape, self.parts)
        return tuple([(span.start * n // p, span.stop * n // p) for span, n, p in spans])
