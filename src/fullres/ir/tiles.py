"""Tiles: ordinary tensors that hold one box of a larger one."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .box import Box, Shape, axis_order, channels_last, dense_strides, is_dense


def crop(tile: Tensor, box: Box) -> Tensor:
    for axis, ((lo, hi), n) in enumerate(zip(box, tile.shape)):
        if hi - lo != n:
            tile = tile.narrow(axis, lo, hi - lo)
    return tile


def strides_in_layout(like: Tensor, shape: Sequence[int]) -> Shape:
    """Return the strides of a dense tile whose axes lie in memory as those of `like` do."""
    strides = like.stride()
    if like.dim() in (4, 5) and strides[1] == 1 and like.shape[1] > 1:
        # Axes of extent one have arbitrary strides, which must not pass for a layout.
        return dense_strides(shape, channels_last(like.dim()))
    return dense_strides(
        shape, None if like.is_contiguous() or 0 in strides else axis_order(strides)
    )


def empty_in_layout(like: Tensor, shape: Sequence[int]) -> Tensor:
    strides = strides_in_layout(like, shape)
    return torch.empty_strided(shape, strides, dtype=like.dtype, device=like.device)


def copy_of(tile: Tensor) -> Tensor:
    return empty_in_layout(tile, tile.shape).copy_(tile)


def is_compact(tile: Tensor) -> bool:
    """Return whether a tile is one range of bytes, and keeps little more than those alive."""
    return is_dense(tile.shape, tile.stride()) and 4 * storage_of(tile).nbytes() <= 5 * tile.nbytes


def memory_key(tile: Tensor) -> int:
    return storage_address(storage_of(tile))


def bytes_of(tile: Tensor) -> Tensor:
    """Return the memory of a dense tile, as a flat tensor of bytes."""
    return tile.as_strided((tile.numel(),), (1,)).view(torch.uint8)


# Bound before a budget wraps the method to materialize virtual tensors.
storage_of = torch.Tensor.untyped_storage
address_of = torch.Tensor.data_ptr
storage_address = torch.UntypedStorage.data_ptr
