"""Generates a large random tensor in chunks, where a probe shows that the stream stays the same."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from ...devices.registry import backend_for
from ...ir.box import Grid, axis_order, ceil_div, dense_strides, is_dense
from ...ir.node import Node, wide
from ...memory.block_array import BlockArray
from ...memory.oom import InternalOOM
from ...memory.pool import MemoryPool
from ...ops.primitives.bitmask import pack, unpack
from ...ops.primitives.map import cast, elementwise
from ...ops.primitives.movement import join, permute, reshape
from ...ops.registry import Layout, Rule, RuleContext, require
from ..calls.op_info import OpInfo

Generate = Callable[[int], Tensor]  # returns the next so many numbers


class RandomOps:
    """The rule of the RNG ops, which unlike the others stores its result in the pool."""

    def __init__(self, pool: MemoryPool, tile: int) -> None:
        self.pool, self.tile, self.device = pool, tile, pool.device
        self._probed: dict[Any, bool] = {}

    def rule(self, info: OpInfo, tensors: list[Tensor]) -> Rule:
        """Return a rule that acts at once, since the random stream must advance in order."""

        def in_chunks(call: RuleContext, *args: Any, **kwargs: Any) -> Any:
            dropout, layout = info.name == "native_dropout", call.result
            takes_tensor = info.in_place or info.ignores_first or dropout
            require(len(tensors) == takes_tensor)
            require(all(is_dense(t.shape, t.stride()) for t in tensors))
            # A kernel may take another path through a tensor that is not contiguous.
            in_order = layout.strides == dense_strides(layout.shape)
            if self.device.type == "cpu":
                require((in_order or info.in_place) and prod(layout.shape) < 1 << 31)
            elif dropout:
                require(is_aligned(tensors[0]))
            else:
                require(in_order and is_one_launch(layout))
            require(not dropout or (args[2] is not False and 0 < args[1] < 1))

            def generate(count: int) -> Tensor:
                if not takes_tensor:
                    return info.op(*[[count] if isinstance(a, list) else a for a in args], **kwargs)
                like = torch.zeros(count, dtype=tensors[0].dtype, device=self.device)
                result = info.op(like, *args[1:], **kwargs)
                return result[1] if dropout else result

            def generate_transposed(count: int) -> Tensor:
                memory = torch.zeros(count, dtype=layout.dtype, device=self.device)
                info.op(memory.view(2, -1).t(), *args[1:], **kwargs)
                return memory

            count, reference = prod(layout.shape), generate
            if self.device.type == "cpu" and not in_order:
                reference = generate_transposed
            scalars = [a for a in args if not isinstance(a, (Node, list))]
            key = (info, layout.dtype, count % 16, in_order, *scalars)
            require(count >= 2 * self._quantum())
            require(self._is_same_stream(key, reference, generate, count, kwargs))
            order = axis_order(layout.strides)
            flat = self._chunks(generate, count, layout.dtype, dropout or info.name == "bernoulli")
            node = reshape(flat, [layout.shape[axis] for axis in order])
            node = permute(node, [order.index(axis) for axis in range(len(order))])
            if dropout:
                return _dropped(args[0], node, args[1]), node
            return cast(node, layout.dtype)

        return in_chunks

    def _quantum(self) -> int:
        """A CPU makes normal numbers 16 at a time. A GPU's threads each make up to 8 per round."""
        if self.device.type == "cpu":
            return 16
        gpu = torch.cuda.get_device_properties(self.device)
        return 8 * gpu.multi_processor_count * gpu.max_threads_per_multi_processor

    def _is_same_stream(
        self, key: Any, reference: Generate, generate: Generate, count: int, kwargs: dict[str, Any]
    ) -> bool:
        """Probe whether two chunks give the numbers and the state that one call gives."""
        if key not in self._probed:
            quantum, generator = self._quantum(), kwargs.get("generator") or self._generator()
            self.pool.make_room(80 * quantum)
            start, tail = generator.get_state(), quantum + count % 16
            tail += tail % 2 * (reference is not generate)  # that one needs two columns
            try:
                whole, end = reference(2 * quantum + tail), generator.get_state()
                generator.set_state(start)
                chunked = torch.cat([generate(2 * quantum), generate(tail)])
                ends_alike = torch.equal(end, generator.get_state())
                self._probed[key] = ends_alike and bool((whole == chunked).all())
            finally:
                generator.set_state(start)
        return self._probed[key]

    def _generator(self) -> torch.Generator:
        return backend_for(self.device).default_generator(self.device)

    def _chunks(self, generate: Generate, count: int, dtype: torch.dtype, is_mask: bool) -> Node:
        """Generate and store equal chunks, and a last one that also takes the remainder."""
        quantum = self._quantum()
        size = max(1, min(self.tile // 4, count // 2) // quantum) * quantum
        equal, parts = count // size - 1, []
        for chunks, length in ((equal, size), (1, count - equal * size)):
            held = ceil_div(length, 8) if is_mask else length
            stored = BlockArray(self.pool, Grid((chunks * held,), (chunks,)))
            for index in stored.grid.indices():
                if not self.pool.make_room(24 * length):
                    raise InternalOOM(24 * length)
                # A kernel allocates first, so an OOM leaves the stream as it was.
                chunk = self.pool.retrying(partial(generate, length))
                if is_mask:
                    chunk = self.pool.retrying(partial(pack, chunk))
                self.pool.put(stored.blocks[index], chunk, own=True)
            node = Node(stored.grid.shape, torch.uint8 if is_mask else dtype)
            node.data = stored
            parts.append(unpack(node, chunks * length) if is_mask else node)
        return join(parts, 0)


def is_aligned(x: Tensor) -> bool:
    """A GPU's dropout deals its numbers out by vectors, whose width follows the input's address."""
    return int(x.storage_offset()) * x.itemsize % 32 == 0


def is_one_launch(layout: Layout) -> bool:
    """A GPU fills a tensor in several launches, with gaps in the stream, if the offset of its last
    element in bytes needs more than 31 bits. No small probe would show that."""
    return (prod(layout.shape) - 1) * layout.dtype.itemsize < (1 << 31) - 1


def _dropped(x: Node, mask: Node, probability: float) -> Node:
    dtype, scale = x.dtype, 1 / (1 - probability)
    return elementwise(lambda t, kept: (t.to(wide(dtype)) * kept * scale).to(dtype), x, mask)
