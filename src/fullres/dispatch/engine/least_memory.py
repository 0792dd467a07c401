"""The least memory in which an op can run, and the ops of its backward pass."""

import warnings
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...ir.box import volume
from ...ir.node import Node
from ...ir.traversal import pending
from ...ops.aten.workspace import is_guessed
from ...ops.registry import Layout, RuleContext, Unsupported
from ..calls.meta import predict
from ..calls.op_info import OpCall, info_of, map_tensors, tensors_in
from ..pytorch import torch_private


class Requirement(NamedTuple):
    tensors: int  # the bytes that must be resident at once
    workspace: int = 0  # what the kernel is known to take beside them


def untiled(call: OpCall) -> Requirement:
    """Return what the call takes on untiled tensors."""
    prediction = predict(call)
    dense = [t for t in call.tensors if t.layout is torch.strided and not t.is_nested]
    sizes = {torch_private.storage_key(t) or id(t): torch_private.storage_size(t) for t in dense}
    sizes |= {record.key: record.nbytes for record in call.records}  # Some show no size.
    workspace = prediction.need - prediction.nbytes
    first = prediction.results[0] if prediction.results else None
    # Such a kernel begins with a copy of its operand in the result's type.
    widens = isinstance(first, Layout) and dense and first.dtype.itemsize > dense[0].itemsize
    if prediction.results and is_guessed(call.info.name) and not widens:
        workspace = max(0, workspace - prediction.nbytes)
    return Requirement(sum(sizes.values()) + prediction.nbytes, workspace)


def smallest_tile(node: Node) -> Requirement:
    """Return what a deferred op takes when every axis that can be split has been."""
    if (op := node.tile_op) is None or op.order is None or op.is_view:
        return Requirement(0)
    box = tuple((0, 1 if axis in op.order else n) for axis, n in enumerate(node.shape + op.inner))
    boxes = [(node, box[: node.rank]), *zip(node.inputs, op.needs(box))]
    nbytes = sum(volume(part) * array.dtype.itemsize for array, part in boxes if part is not None)
    return Requirement(nbytes, op.scratch(box, nbytes))


def of_backward(call: OpCall) -> list[Requirement] | None:
    """Return what each op of the call's backward pass takes, or None if that cannot be known."""
    calls: list[OpCall] = []

    def record(op: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        calls.append(OpCall(info_of(op), args, kwargs))
        return op(*args, **kwargs)

    def twin(t: Tensor) -> Tensor:
        new = torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta")
        return new.requires_grad_().clone() if t.requires_grad else new

    # Any op may lack a meta kernel, or have a derivative that reads values.
    with suppress(Exception):
        with (
            warnings.catch_warnings(),
            torch.overrides.enable_reentrant_dispatch(),
            torch_private.Mode(record).pushed(),
            # The program's own hooks, such as a checkpoint's, must not see these tensors.
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach),
        ):
            warnings.simplefilter("ignore")
            args, kwargs = map_tensors(twin, (call.args, call.kwargs))
            results = [t for t in tensors_in([call.info.op(*args, **kwargs)]) if t.grad_fn]
            grads = [torch.empty_like(result) for result in results]
            calls.clear()
            with torch.no_grad():
                results[0].grad_fn(*grads)  # type: ignore[misc, operator]
        return [_in_tiles_or_not(each, call.device) for each in calls if not each.info.is_view]
    return None


def _in_tiles_or_not(call: OpCall, device: torch.device) -> Requirement:
    info, layouts = call.info, predict(call).results
    if info.rule is not None and layouts:
        names = [argument.name for argument in info.arguments]
        context = RuleContext(info.functional, info.name, device, layouts, names)
        bound = info.bind(call.args, call.kwargs)
        args, kwargs = map_tensors(lambda tensor: Node(tensor.shape, tensor.dtype), bound)
        with suppress(Unsupported):
            made = info.rule(context, *args, **kwargs)
            nodes = [
                n for n in (made if isinstance(made, tuple) else [made]) if isinstance(n, Node)
            ]
            return max(map(smallest_tile, pending(nodes)), default=Requirement(0))
    return untiled(call)
