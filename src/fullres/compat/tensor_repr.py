"""Prints a virtual tensor from its corners, which are all that PyTorch shows of a large one.

`raw_access` applies this, on every PyTorch version.
"""

from itertools import product

import torch
from torch import Tensor

from ..dispatch.pytorch import torch_private
from ..dispatch.storage.materialize import Materializer
from ..ops.primitives.movement import narrow
from ..ops.registry import Unsupported


def corners(materializer: Materializer, tensor: Tensor) -> Tensor:
    """Return a small tensor whose summary reads the same, if `tensor` is large and virtual."""
    record, (threshold, edge) = materializer.storages.find(tensor), torch_private.print_limits()
    if record is None or record.node is None or tensor.numel() <= threshold or not edge:
        return tensor
    try:
        node = materializer.storages.node_of(tensor)
    except Unsupported:
        return tensor
    # A run has a start in the tensor, a start in the small one, and a length.
    runs = [
        [(0, 0, edge), (n - edge, edge + 1, edge)] if n > 2 * edge else [(0, 0, n)]
        for n in tensor.shape
    ]
    shape = [min(n, 2 * edge + 1) for n in tensor.shape]
    small, pieces = torch.zeros(shape, dtype=tensor.dtype, device=tensor.device), {}
    for corner in product(*runs):
        piece, place = node, small
        for axis, (start, to, length) in enumerate(corner):
            piece, place = narrow(piece, axis, start, length), place.narrow(axis, to, length)
        pieces[piece] = place
    materializer.compute(list(pieces))
    for piece, place in pieces.items():
        materializer.copy(piece, place)
    return small
