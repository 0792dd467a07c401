"""Finds out whether an op's kernel takes the types of a call, which meta kernels rarely check.

Otherwise a rule would raise the error later, at another line, or give a result that PyTorch cannot.
"""

import re
from typing import Any

import torch
from torch import Tensor

from .op_info import OpInfo, map_tensors

_LONGEST_AXIS, _MOST_ELEMENTS = 8, 1 << 18
_ABOUT_TYPES = re.compile(r"not implemented|support|type|bool|float|complex|integ", re.IGNORECASE)


def check_types(
    info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Tensor]
) -> None:
    """Run the kernel on a shrunken call, and raise what it has to say against the types."""
    if info.rule is None or info.is_pointwise or info.is_random or not _is_unusual(tensors):
        return
    if "backward" in info.name or any(_LONGEST_AXIS ** t.dim() > _MOST_ELEMENTS for t in tensors):
        return  # backward kernels trust their sizes, and autograd gives them the forward types

    # Along an axis of length one, a reduction may skip the kernel that its tiles would call.
    shortest = 2 if len(tensors) == 1 else 0

    def shrunken(tensor: Tensor) -> Tensor:
        return tensor.new_zeros([min(max(n, shortest), _LONGEST_AXIS) for n in tensor.shape])

    def small(argument: Any) -> Any:
        if isinstance(argument, list) and all(type(n) is int for n in argument):
            return [min(n, _LONGEST_AXIS) for n in argument]
        return map_tensors(shrunken, argument)

    try:
        info.op(*map(small, args), **map_tensors(shrunken, kwargs))
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        if _ABOUT_TYPES.search(str(error)):  # any other may come from the shrinking
            raise


def _is_unusual(tensors: list[Tensor]) -> bool:
    """Kernels take one floating-point type with int64 indices, and on a GPU half precision too."""
    if not tensors:
        return False
    first = tensors[0]
    if not first.is_floating_point() or first.itemsize < (4 if first.is_cpu else 2):
        return True
    return first.is_cpu and any(t.dtype not in (first.dtype, torch.int64) for t in tensors)
