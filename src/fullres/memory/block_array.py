"""The data of computed nodes: blocks in the pool, or a resident tensor that is borrowed."""

from collections import defaultdict
from functools import partial

from torch import Tensor

from ..ir.box import Box, Grid, Index, channels_last, extent, overlap, relative, whole
from ..ir.tiles import crop, empty_in_layout
from ..sizes import MIB
from .blocks import Block
from .pool import MemoryPool


class Borrowed:
    """Reads a resident tensor in place. Its owner replaces this with a copy before any write."""

    __slots__ = "order", "tensor"

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.order = channels_last(tensor.dim())  # in which to split its axes, should it spill

    def expect(self, box: Box) -> None:
        """Note a reader's box, so that blocks would be cut along the axes that it splits."""
        lengths = extent(box)
        order = sorted(self.order, key=lambda axis: lengths[axis] == self.tensor.shape[axis])
        self.order = tuple(order)

    def read(self, box: Box) -> Tensor:
        return crop(self.tensor, box)

    def copies(self, box: Box) -> bool:
        return False

    def parts(self, box: Box) -> list[Box]:
        return [box]

    def boxes(self) -> list[Box]:
        return [whole(self.tensor.shape)]


class BlockArray:
    """Holds one block per box of a grid. The blocks are released with this object."""

    __slots__ = "blocks", "grid", "pool"

    def __init__(self, pool: MemoryPool, grid: Grid) -> None:
        self.pool, self.grid = pool, grid
        self.blocks: defaultdict[Index, Block] = defaultdict(Block)

    def __del__(self) -> None:
        self.pool.dead.append(self.blocks.values())

    @classmethod
    def copy(cls, pool: MemoryPool, source: Borrowed, tile: int, *, spill: bool) -> "BlockArray":
        """Cut a tensor into blocks. With `spill` they go straight down, and need no room."""
        tensor, shape = source.tensor, tuple(source.tensor.shape)
        tile = max(tile, min(tensor.nbytes // 64, MIB))  # a forced tile may be tiny
        grid = Grid.of_size(shape, max(1, tile // tensor.itemsize), source.order)
        stored, put = cls(pool, grid), pool.put_below if spill else pool.put
        for index in grid.indices():
            pool.retrying(partial(put, stored.blocks[index], source.read(grid.box(index))))
        return stored

    def read(self, box: Box) -> Tensor:
        """Return the values in `box`, as a view if one block holds them all."""
        tile = None
        for index in self.grid.touching(box):
            held = self.grid.box(index)
            part = overlap(box, held)
            piece = crop(self.pool.get(self.blocks[index]), relative(part, held))
            if part == box:
                return piece
            if tile is None:
                tile = empty_in_layout(piece, extent(box))
            crop(tile, relative(part, box)).copy_(piece)
        assert tile is not None
        return tile

    def copies(self, box: Box) -> bool:
        """Return whether `read` gives a new tensor, which is the caller's to write to after all."""
        return any(len(span) > 1 for span in self.grid.spans(box))

    def parts(self, box: Box) -> list[Box]:
        return [overlap(box, self.grid.box(index)) for index in self.grid.touching(box)]

    def boxes(self) -> list[Box]:
        """Return the boxes that can be read without a copy, those in memory first."""
        order = sorted(self.grid.indices(), key=lambda index: self.blocks[index].tensor is None)
        return [self.grid.box(index) for index in order]

    def shrink_blocks(self, tile: int, itemsize: int) -> None:
        """Cut blocks that are much larger than a tile, as those of a larger budget are."""
        tile, shape = max(tile, MIB), self.grid.shape
        if max([block.nbytes for block in self.blocks.values()], default=0) > 4 * tile:
            self.regrid(Grid.of_size(shape, tile // itemsize, channels_last(len(shape))))

    def regrid(self, grid: Grid) -> None:
        """Cut the blocks smaller, for a reader whose boxes would each touch most of them."""
        finer = BlockArray(self.pool, grid)
        for box in self.boxes():
            self.pool.make_room(2 * max(block.nbytes for block in self.blocks.values()))
            held = self.read(box)
            for index in grid.touching(box):
                part = grid.box(index)
                inside = overlap(part, box) == part
                piece = crop(held, relative(part, box)) if inside else self.read(part)
                self.pool.retrying(partial(self.pool.put, finer.blocks[index], piece))
        self.grid, self.blocks, finer.blocks = grid, finer.blocks, self.blocks
