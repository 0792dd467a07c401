"""The sizes and the measured rates on which all planning rests. Costs are in seconds."""

from functools import cached_property

import torch

from ..devices.base import Backend
from ..devices.tuning import TUNING
from ..devices.typical import LAUNCHES_PER_OP, Rates
from ..ir.node import Node
from ..ir.traversal import largest_operand
from ..memory.pool import MemoryPool
from .clock import Clock
from .remat import Prices
from .tiled_step import EXPOSED, POINTWISE_PASSES

# FLOPs per byte. Such a kernel gains little from the cache, and loses much on a thin tile, so its
# halo may come on top of the tile size.
_DENSE = 128
_TIMED_TYPES = torch.float16, torch.bfloat16, torch.float64
_OPS_PER_TILE = 6  # A tile with its fused ops takes the host as long as so many ops.
_TEMPORARIES, _IN_TRANSIT = 5, 3  # in tiles: what one task holds, and the blocks on PCIe


class CostModel:
    def __init__(self, pool: MemoryPool, backend: Backend, tile: int | None) -> None:
        self.pool, self.backend, self.forced = pool, backend, tile is not None
        self.resize(tile or backend.tile_size(pool.limit))
        self.piecewise = backend.is_asynchronous  # see `run_tile`
        self.tasks_ahead = 24 if backend.is_asynchronous else 8
        self.keeps_results = True  # Otherwise only small ones outlive their pipeline.
        self.clock = Clock(lambda: self.copy_rate)
        self._flops: dict[torch.dtype, float] = {}

    def resize(self, tile: int) -> None:
        """Fit the sizes to that tile and to the pool's limit."""
        self.tile, self.largest_tile = tile, max(tile, self.pool.limit // 40)
        self.cap = self.pool.limit // 6  # for all the arrays of one tile together
        # How far transfers run ahead of the tiles that need them. `tasks_ahead` says it in tasks.
        prefetches = self.backend.is_asynchronous and not self.forced
        self.ahead = int(TUNING.prefetched_tiles * tile) if prefetches else 0

    @cached_property
    def bandwidth(self) -> float:
        return self.backend.bytes_per_second()

    @cached_property
    def launch(self) -> float:
        """The host's seconds for one op that the engine adds."""
        return LAUNCHES_PER_OP * self.backend.launch_seconds()

    @property
    def copy_rate(self) -> float:
        """The bytes per second between the device and its backing store, each way."""
        return self.pool.backing_store.bytes_per_second

    def rates(self) -> Rates:
        """Return the measured rates, with the arithmetic of the fastest type seen so far."""
        return Rates(
            max(self._flops.values(), default=0.0), self.bandwidth, self.copy_rate, self.launch
        )

    def flops(self, dtype: torch.dtype) -> float:
        """Return the device's arithmetic per second in that type."""
        if dtype not in self._flops:
            timed = dtype if dtype in _TIMED_TYPES else torch.float32
            self._flops[dtype] = self.backend.flops_per_second(timed)
        return self._flops[dtype]

    def seconds(self, nbytes: int, flops: float, dtype: torch.dtype | None) -> float:
        """Return the time of a kernel that reads and writes `nbytes`, and does that arithmetic."""
        moving = nbytes / self.bandwidth
        return max(moving, flops / self.flops(dtype)) if flops and dtype else moving

    def tiling_seconds(self, nbytes: int) -> float:
        """Return the host's time for running one op on a tensor of that size in tiles."""
        return _OPS_PER_TILE * self.launch * nbytes / self.tile

    def tile_for(self, node: Node) -> int:
        """Return the node's tile size, which is larger if each tile must rearrange weights."""
        tile_op = node.tile_op
        assert tile_op is not None
        if tile_op.constant:
            return self.largest_tile
        if self.forced:
            return max(self.tile, min(tile_op.setup, self.largest_tile))
        tile = self.tile * 3 // 2 if tile_op.flops > _DENSE * largest_operand(node) else self.tile
        return min(max(tile, 2 * tile_op.setup), self.largest_tile)

    def wide_tile(self, groups: int, spare: int) -> int:
        """Return a tile whose kernel lasts until the next is queued, as far as `spare` allows."""
        if self.forced or not self.backend.is_asynchronous:
            return 0
        enough = int(_OPS_PER_TILE * self.launch * self.bandwidth)
        return min(enough, min(spare, self.pool.capacity) // (groups + _TEMPORARIES))

    def transposing_tile(self, groups: int) -> int:
        """Return the largest tile that fits, since a transposition moves a piece for each pair."""
        if self.forced or not self.backend.is_asynchronous:
            return 0 if self.forced else self.largest_tile
        return self.pool.capacity // (groups + _TEMPORARIES + _IN_TRANSIT)

    def cap_for(self, tile: int) -> int:
        """Return the most that all the arrays of one such larger tile may take."""
        return max(self.cap, min(_TEMPORARIES * tile, self.pool.capacity // 2))

    def buffered(self, node: Node) -> int:
        """Return what one more fusion root adds to the blocks that a pipeline holds at a time."""
        assert node.tile_op is not None
        setup = min(node.tile_op.setup, self.largest_tile)
        return 2 * min(largest_operand(node), self.tile_for(node)) + setup

    def buffers(self) -> int:
        """Return how many bytes of blocks a pipeline may hold between its groups."""
        pool = self.pool
        fixed = min(pool.user_tensors.state_bytes + pool.untracked, pool.limit * 2 // 3)
        # On a GPU, a second pass over stored blocks costs more than a smaller cache of them.
        return (pool.limit - fixed) * (2 if self.backend.is_asynchronous else 1) // 3

    def room_to_keep(self) -> int:
        """Return the bytes of costly results that may outlive a pipeline without spilling."""
        return self.pool.room if self.keeps_results else self.tile

    def prices(self) -> Prices:
        """Return what storing and recomputing add to a step that runs in tiles."""
        if not self.keeps_results:
            return Prices(0, 1, 0, 0, lambda dtype: 0, True)
        if self.backend.is_asynchronous:
            read, cheap = EXPOSED / self.copy_rate, POINTWISE_PASSES / self.bandwidth
            return Prices(
                read, 1.5 * read, cheap, 2 * cheap, lambda t: 1 / self.flops(t), True, EXPOSED
            )
        # Tiles stay in the cache, and reach about two thirds of the best rate of arithmetic.
        read, efficiency = 1 / (1.5 * self.copy_rate), 2 / 3
        flop = 1 / (efficiency * self.flops(torch.float32))
        return Prices(read, 1.5 * read, 0.1 * read, 0.3 * read, lambda dtype: flop, False)

    def charge(self, nbytes: int, flops: float, dtype: torch.dtype) -> None:
        """Put the kernels of one tile on the clock."""
        if self.backend.is_asynchronous:
            self.clock.run_kernel(self.seconds(nbytes, flops, dtype))
