"""In-place ops whose target shares memory with another of their arguments.

A rule reads the values from before the write. PyTorch's kernels either refuse such a call, or read
some elements after they have written them.
"""

from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from torch import Tensor

from ...ir.box import is_dense
from ...ops.registry import require
from ..calls.op_info import OpInfo
from ..pytorch import torch_private

_EFFORT: Any = 10_000  # candidate solutions that NumPy may try before it gives up


def is_same_view(a: Tensor, b: Tensor) -> bool:
    """Return whether the two tensors show the same elements of one storage in the same way."""
    return torch_private.storage_key(a) == torch_private.storage_key(b) and _view(a) == _view(b)


def require_no_overlap(info: OpInfo, target: Tensor, others: list[Tensor]) -> None:
    """Raise PyTorch's error if it would see an overlap, and `Unsupported` for any other overlap."""
    key = torch_private.storage_key(target)
    for other in others:
        if torch_private.storage_key(other) != key or info.name == "fill":  # which copies first
            continue
        if (info.is_pointwise and _view(other) == _view(target)) or not _meet(target, other):
            continue
        dense = all(is_dense(t.shape, t.stride()) for t in (target, other))
        alike = (target.nbytes, *_view(target)[1:]) == (other.nbytes, *_view(other)[1:])
        if info.is_pointwise and dense and not alike:
            sample = torch.empty(3, device="cpu")
            sample[1:].copy_(sample[:-1])  # let PyTorch word the error
        require(False)


def _view(tensor: Tensor) -> tuple[Any, ...]:
    signs = tensor.is_conj(), tensor.is_neg()
    return (tensor.shape, tensor.dtype, signs), tensor.stride(), tensor.storage_offset()


def _meet(a: Tensor, b: Tensor) -> bool:
    """Return whether two views of one storage have a byte in common, as far as can be told."""
    origin = np.empty(1, np.uint8)

    def addresses(tensor: Tensor) -> Any:
        """The array lies over memory that does not exist, and is never read."""
        steps = [n * tensor.itemsize for n in (int(tensor.storage_offset()), *tensor.stride())]
        return as_strided(origin, (2, *tensor.shape, tensor.itemsize), (*steps, 1))[1]

    return np.may_share_memory(addresses(a), addresses(b), _EFFORT)
