"""The memory and arithmetic of an op on untiled tensors, worked out quickly from its shapes.

A meta kernel takes up to milliseconds for each new shape, which a GPU would spend waiting. These
formulas cover the common ops. They may be a little off, since the allocator has the last word.
"""

from collections.abc import Callable
from math import prod
from typing import NamedTuple

from torch import Tensor

from ...memory.pool import MemoryPool
from ...sizes import MIB
from .meta import predict
from .op_info import OpCall, tensors_in


class Footprint(NamedTuple):
    nbytes: int  # of the new results
    flops: int = 0


_NOTHING = Footprint(0)
_LEAST_SCRATCH = 32 * MIB  # as much as cuBLAS takes for a new handle
_SORTING = 64  # bytes per index


def footprint(call: OpCall) -> Footprint:
    """Return what the call would allocate and compute."""
    info = call.info
    if info.is_foreach:
        made = () if info.in_place or "norm" in info.name else tensors_in(call.args[:1])
        return Footprint(sum([tensor.nbytes for tensor in made]))
    if not info.returns_tensors or (info.in_place and (info.is_pointwise or info.overwrites)):
        return _NOTHING
    formula = _pointwise if info.is_pointwise else _FORMULAS.get(info.name)
    try:
        found = formula(call) if formula else None
    except (IndexError, RuntimeError, ZeroDivisionError):  # bad arguments, or a sparse tensor
        found = None
    if found is not None:
        return found
    prediction = predict(call)
    return Footprint(prediction.nbytes if prediction.results else prediction.need)


def flops_of(call: OpCall) -> int:
    """Return the arithmetic of a convolution, a product or attention, and zero for other ops."""
    return footprint(call).flops if call.info.name in _FORMULAS else 0


def workspace_of(call: OpCall, pool: MemoryPool) -> int:
    """Return the room to leave for cuDNN, which without it keeps to a slower algorithm for good.

    Its quick ones transform the input, into another layout or for Winograd's method. Room for
    more than an eighth of the budget would cost a step up to a quarter of its time.
    """
    if not call.info.name.startswith("convolution") or call.device != pool.device:
        return 0
    x, weight = call.args[call.info.name != "convolution" :][:2]
    needs_one = weight.shape[2:].numel() > 1 < weight.shape[1]  # Depthwise kernels take none.
    return 2 * x.nbytes if needs_one and 2 * x.nbytes <= pool.limit // 8 else 0


def scratch_of(call: OpCall) -> int:
    """Return a generous guess at the scratch memory of a kernel that cannot be tried twice."""
    info = call.info
    if info.is_retryable or info.is_foreach or info.is_collective or info.overwrites:
        return 0
    if not info.in_place:  # Such as a sort with `out=`, or the kernel of a library.
        least = _LEAST_SCRATCH if info.is_recurrent or info.op.namespace != "aten" else 0
        return max(least, sum([t.numel() * t.itemsize for t in call.tensors]))
    # An accumulation sorts its indices in several buffers, and may copy its target and its terms.
    target, *others = call.tensors
    places = [tensor.numel() for tensor in others if not tensor.is_floating_point()]
    copied = others if others and target.is_contiguous() else call.tensors
    return _SORTING * max(places, default=0) + 2 * sum([t.numel() * t.itemsize for t in copied])


def _pointwise(call: OpCall) -> Footprint | None:
    if len(call.tensors) == 2 and not call.kwargs:  # by far the commonest case
        a, b = call.tensors
        if a.shape == b.shape and a.dtype is b.dtype and a.dtype.is_floating_point:
            return Footprint(a.nbytes)
    largest = max(call.tensors, key=Tensor.numel, default=None)
    if largest is None:
        return None
    shape, dtype = largest.shape, call.kwargs.get("dtype") or largest.dtype
    itemsize = dtype.itemsize if dtype.is_floating_point else max(dtype.itemsize, 4)
    for tensor in call.tensors:
        if tensor is not largest and tensor.dim():
            itemsize, extents = max(itemsize, tensor.itemsize), tensor.shape
            if extents != shape and (
                len(extents) > len(shape) or any(a > b for a, b in zip(extents[::-1], shape[::-1]))
            ):
                return None
    return Footprint(shape.numel() * itemsize)


def _convolution(call: OpCall) -> Footprint:
    x, weight, _, stride, padding, dilation, transposed, _, groups = call.args
    places = x.shape[0]
    for axis, (n, k) in enumerate(zip(x.shape[2:], weight.shape[2:])):
        step, reach = stride[axis % len(stride)], dilation[axis % len(dilation)] * (k - 1) + 1
        trim = reach - 2 * padding[axis % len(padding)]
        places *= max(0, n * step + trim if transposed else (n - trim) // step + 1)
    elements = places * (weight.shape[1] * groups if transposed else weight.shape[0])
    strided = x.numel() if transposed else elements
    return Footprint(elements * x.itemsize, 2 * strided * prod(weight.shape[1:]))


def _convolution_backward(call: OpCall) -> Footprint:
    grad, x, weight = call.args[:3]
    for_x, for_weight, _ = call.args[10]
    flops = 2 * (x if call.args[7] else grad).numel() * prod(weight.shape[1:])
    return Footprint(for_x * x.nbytes + for_weight * weight.nbytes, (for_x + for_weight) * flops)


def _product(call: OpCall) -> Footprint:
    left, right = call.tensors[-2:]
    elements = prod(left.shape[:-1]) * right.shape[-1]
    return Footprint(elements * left.itemsize, 2 * elements * left.shape[-1])


def _attention(call: OpCall) -> Footprint:
    """The forward pass has two products of queries by keys, and the backward pass five."""
    is_backward = call.info.name.endswith("_backward")
    query, key = call.args[is_backward:][:2]
    return Footprint(
        predict(call).nbytes, (10 if is_backward else 4) * query.numel() * key.shape[-2]
    )


def _like(place: int) -> Callable[[OpCall], Footprint]:
    """Return the formula of ops whose only large result has the size of one argument."""
    return lambda call: Footprint(call.args[place].nbytes)


def _joined(call: OpCall) -> Footprint:
    return Footprint(sum([tensor.nbytes for tensor in call.tensors]))


def _sum(call: OpCall) -> Footprint:
    x, dims = call.args[0], call.args[1] if len(call.args) > 1 else None
    return Footprint(x.nbytes // prod([x.shape[dim] for dim in dims]) if dims else 0)


_LIKE_FIRST = (
    "native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm", "native_layer_norm",
    "native_group_norm", "native_batch_norm_backward", "cudnn_batch_norm_backward",
    "miopen_batch_norm_backward", "native_layer_norm_backward", "native_group_norm_backward",
    "_softmax", "_log_softmax", "_safe_softmax", "_softmax_backward_data",
    "_log_softmax_backward_data", "roll", "flip",
)  # fmt: skip
_LIKE_SECOND = (
    "max_pool2d_with_indices_backward", "max_pool3d_with_indices_backward", "avg_pool2d_backward",
    "avg_pool3d_backward", "_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward",
)  # fmt: skip
_ATTENTION = [
    f"_scaled_dot_product_{kernel}"
    for kernel in (
        "efficient_attention",
        "flash_attention",
        "cudnn_attention",
        "flash_attention_for_cpu",
    )
]
_FORMULAS: dict[str, Callable[[OpCall], Footprint]] = {
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    **dict.fromkeys(("mm", "addmm", "bmm", "baddbmm"), _product),
    **dict.fromkeys([name + end for name in _ATTENTION for end in ("", "_backward")], _attention),
    **dict.fromkeys(("cat", "stack"), _joined),
    **dict.fromkeys(("sum", "mean"), _sum),
    **dict.fromkeys(_LIKE_FIRST, _like(0)),
    **dict.fromkeys(_LIKE_SECOND, _like(1)),
}
