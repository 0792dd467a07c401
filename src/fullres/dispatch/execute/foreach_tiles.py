"""Runs one element of a call over lists in tiles, for a parameter that is too large to be whole."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...ir.box import dense_strides, is_dense
from ...ir.node import Node, SourceLocation
from ...ops.primitives.map import elementwise
from ...ops.registry import Layout, aten, require
from ..calls.foreach import is_elementwise, tensor_lists
from ..calls.op_info import OpCall, info_of, map_tensors
from ..storage.table import StorageTable
from .lazy import Built
from .mem_overlap import is_same_view, require_no_overlap

Running = Callable[[OpCall], Any]  # runs a call the general way


def build(storages: StorageTable, call: OpCall, origin: SourceLocation) -> Built:
    """Return nodes that call the op's own kernel on tiles, or raise `Unsupported`."""
    info = call.info
    require(is_elementwise(info) and not call.kwargs.get("memory_format"))
    operands = [tensors[0] for tensors in tensor_lists(call)]
    lead = max(operands, key=Tensor.dim)
    tiled = [tensor for tensor in operands if tensor.dim()]
    require(lead.dim() > 0 and all(tensor.shape == lead.shape for tensor in tiled))
    require(all(t.device == storages.device and not (t.is_conj() or t.is_neg()) for t in tiled))
    targets = [tensor for tensor in info.targets(call.args, call.kwargs) if tensor.dim()]
    for target in targets:
        require(is_dense(target.shape, target.stride()))
        require_no_overlap(
            info, target, [tensor for tensor in tiled if not is_same_view(tensor, target)]
        )
    require(
        not any(r.is_virtual for t in call.tensors if t.numel() < 2 and (r := storages.find(t)))
    )
    places = {id(tensor): place for place, tensor in enumerate(tiled)}
    # The tiles run later, when a step count or a loss scale may have changed.
    template = map_tensors(
        lambda t: _Tile(places[id(t)]) if id(t) in places else t.clone(), (call.args, call.kwargs)
    )
    written = [places[id(target)] for target in targets]
    kernel = partial(_on_tiles, info.kernel, template, written)
    trial = kernel(
        None, *[tensor.new_ones(1) for tensor in tiled]
    )  # which raises as the call would
    inputs = [storages.node_of(tensor) for tensor in tiled]

    def node(place: int | None, dtype: torch.dtype) -> Node:
        made = elementwise(partial(kernel, place), *inputs, dtype=dtype, temporaries=1)
        made.origin = origin
        return made

    if info.in_place:
        writes = [(target, node(place, target.dtype)) for target, place in zip(targets, written)]
        return Built([], writes, [], True, origin)
    strides = lead.stride() if is_dense(lead.shape, lead.stride()) else dense_strides(lead.shape)
    layout = Layout(tuple(lead.shape), strides, trial.dtype)
    return Built([(node(None, trial.dtype), layout)], [], [], True, origin)


def as_plain_ops(call: OpCall, run: Running) -> list[Tensor]:
    """Run a reduction or a copy of one tensor as ops that have rules, or raise `Unsupported`."""

    def op(overload: Any, *args: Any, **kwargs: Any) -> Any:
        return run(OpCall(info_of(overload), args, kwargs))

    name = call.info.name
    (tensors, *rest), _ = call.info.bind(call.args, call.kwargs)
    if name == "_foreach_norm":
        dtype = rest[1] if len(rest) > 1 else None
        return [op(aten.linalg_vector_norm.default, tensors[0], rest[0], dtype=dtype)]
    if name == "_foreach_copy" and call.info.in_place:
        op(aten.copy_.default, tensors[0], rest[0][0], rest[1])
        return []
    if name == "_foreach_max":
        return [op(aten.max.default, tensors[0])]
    require(name == "_amp_foreach_non_finite_check_and_unscale")
    found_inf, inverse_scale = rest
    is_finite = op(aten.lt.Scalar, op(aten.abs.default, tensors[0]), torch.inf)
    has_overflowed = op(aten.logical_not.default, op(aten.all.default, is_finite))
    op(aten.masked_fill_.Scalar, found_inf, has_overflowed, 1)
    op(aten.mul_.Tensor, tensors[0], inverse_scale.reshape(()))
    return []


class _Tile(int):
    """Stands for the tile of the operand with this number."""


def _on_tiles(
    kernel: Callable[..., Any],
    template: Any,
    written: list[int],
    wanted: int | None,
    *tiles: Tensor,
) -> Any:
    """Call the kernel, and return its result or else the new values of the operand `wanted`."""
    # A fused kernel wants one layout throughout, and a tile may be part of a stored block.
    operands = [
        tile.clone(memory_format=torch.contiguous_format) if place in written else tile.contiguous()
        for place, tile in enumerate(tiles)
    ]
    args, kwargs = template
    args = [[operands[a[0]]] if _is_tile(a) else a for a in args]
    returned = kernel(*args, **kwargs)
    return operands[wanted] if wanted is not None else returned and returned[0]


def _is_tile(argument: Any) -> bool:
    return isinstance(argument, (list, tuple)) and bool(argument) and type(argument[0]) is _Tile
