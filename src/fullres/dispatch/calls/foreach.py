"""Takes apart a call over lists of tensors, such as `_foreach_add_` or a fused optimiser's."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ...ir.box import is_dense
from .op_info import OpCall, OpInfo

_UNTAGGED = {"zero", "copy", "clone"}


def length_of(call: OpCall) -> int:
    """Return the length of the call's lists, or zero if it cannot be taken apart."""
    lists = [argument for argument in call.args if is_per_element(call.info, argument)]
    lengths = {len(argument) for argument in lists}
    has_out = any(isinstance(argument, list) for argument in call.kwargs.values())
    is_known = call.info.op.namespace == "aten" and (call.info.in_place or call.info.returns_one)
    return lengths.pop() if len(lengths) == 1 and is_known and not has_out else 0


def is_per_element(info: OpInfo, argument: Any) -> bool:
    """Return whether an argument has one entry for each element of the call."""
    if isinstance(argument, (list, tuple)):
        return bool(argument)  # A fused optimiser passes an empty list for state that it lacks.
    return isinstance(argument, Tensor) and argument.dim() == 1 and "addc" in info.name


def select(call: OpCall, places: Sequence[int]) -> OpCall:
    """Return the same call on some of its elements."""

    def part(argument: Any) -> Any:
        if not is_per_element(call.info, argument):
            return argument
        if isinstance(argument, Tensor):
            return argument[list(places)]
        return [argument[place] for place in places]

    return OpCall(call.info, tuple(map(part, call.args)), call.kwargs)


def tensor_lists(call: OpCall) -> list[Sequence[Tensor]]:
    """Return the arguments that have one tensor for each element."""
    lists = [argument for argument in call.args if isinstance(argument, (list, tuple))]
    return [tensors for tensors in lists if tensors and isinstance(tensors[0], Tensor)]


@cache
def is_elementwise(info: OpInfo) -> bool:
    """Return whether each value that the op gives depends only on those at its own index."""
    if info.op.namespace != "aten" or not info.is_foreach:
        return False
    if info.name.startswith("_fused_"):
        return info.in_place
    name = info.name.removeprefix("_foreach_")
    packet = getattr(torch.ops.aten, name, None) if name != "max" else None
    tags = [getattr(packet, overload).tags for overload in packet.overloads()] if packet else []
    return name in _UNTAGGED or any(torch.Tag.pointwise in each for each in tags)


def is_uniform(call: OpCall) -> bool:
    """Return whether every result or target is laid out like its element of the first list.

    The other operands of an element have that shape too, or are scalars, and overlap no target.
    """
    first, *others = tensor_lists(call)
    dtype = first[0].dtype
    if first is not call.args[0] or not dtype.is_floating_point or call.kwargs.get("memory_format"):
        return False
    for place, lead in enumerate(first):
        shape, strides = lead.shape, lead.stride()
        if lead.dtype != dtype or not (lead.is_contiguous() or is_dense(shape, strides)):
            return False
        for tensors in others:
            other = tensors[place]
            if other.dtype != tensors[0].dtype or other.device != lead.device:
                return False
            if other.dim() and other.shape != shape:
                return False
            if not call.info.in_place and (other.dtype != dtype or not _is_laid_out(other, lead)):
                return False
    return all(tensor.device == call.device and not tensor.is_neg() for tensor in first)


def _is_laid_out(tensor: Tensor, lead: Tensor) -> bool:
    return all(a == b or n == 1 for a, b, n in zip(tensor.stride(), lead.stride(), lead.shape))
