"""The shapes, types and strides of an op's results, without running it on the real tensors.

Strides decide whether `reshape` aliases and where random numbers land. Even that of an axis of
length one counts: it tells later kernels whether the tensor is channels-last.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ir.box import channels_last, dense_strides, is_dense
from ...ir.node import Node, wide
from ...ops.registry import Layout
from ..pytorch import torch_private
from .op_info import OpInfo, map_tensors, tensors_in

# Meta kernels are quick, but many order a result's axes otherwise than the real kernel does.
# These take no sizes as arguments, so the real one can be asked, on a sample.
_SAMPLED = {
    "native_batch_norm", "native_batch_norm_backward", "_softmax_backward_data", "_log_softmax",
    "_log_softmax_backward_data", "log_sigmoid_forward", "log_sigmoid_backward",
    "_prelu_kernel_backward", "mse_loss", "mse_loss_backward", "smooth_l1_loss",
    "smooth_l1_loss_backward", "binary_cross_entropy", "binary_cross_entropy_backward",
    "binary_cross_entropy_with_logits", "huber_loss", "huber_loss_backward", "linalg_vector_norm",
    "flip", "roll", "sort", "tril", "triu", "index", "index_add", "index_copy", "index_fill",
    "cat",
}  # fmt: skip
_CONTIGUOUS = {"native_layer_norm", "native_layer_norm_backward", "glu_backward", "im2col"}
# On some devices these follow the memory format of their input, as upsampling and the vendors'
# norms do everywhere. Each has a small call that shows whether it does.
_MAY_KEEP_FORMAT: dict[str, Callable[[Tensor], Tensor]] = {
    "native_group_norm": lambda x: F.group_norm(x, 1),
    "channel_shuffle": lambda x: F.channel_shuffle(x, 2),
    "pixel_shuffle": lambda x: F.pixel_shuffle(x, 2),
    "pixel_unshuffle": lambda x: F.pixel_unshuffle(x, 2),
    "max_unpool2d": lambda x: F.max_unpool2d(x, x.long(), [2, 2]),
    "reflection_pad2d": lambda x: F.pad(x, [1] * 4, "reflect"),
    "reflection_pad3d": lambda x: F.pad(x, [1] * 6, "reflect"),
    "replication_pad2d": lambda x: F.pad(x, [1] * 4, "replicate"),
    "replication_pad3d": lambda x: F.pad(x, [1] * 6, "replicate"),
}
_POOLS = {"max_pool2d_with_indices", "avg_pool2d"}  # all their results do, on every device
_TRANSFORMS = {"_fft_r2c", "_fft_c2c", "_fft_c2r"}
_VENDOR_NORMS = {"cudnn_batch_norm", "miopen_batch_norm"}


def layouts_of(
    info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Tensor], exact: bool
) -> tuple[Any, ...]:
    """Return a layout for each result. Without `exact` this is quicker, but strides may differ."""
    if info.is_pointwise and tensors:
        return _of_pointwise(info, args, kwargs, tensors)
    results = _by_meta(info, args, kwargs, "meta")
    if not tensors or not results:
        return results
    if exact and info.name in _TRANSFORMS:  # each library has its own order of axes
        sizes = (min(args[3], 2),) if info.name == "_fft_c2r" else args[3:]
        (small,) = _by_sample(info, (*args[:3], *sizes), kwargs, fill=0)
        return (replace(results[0], strides=_strides_like(small, results[0].shape)),)
    if exact and any(t.stride() != dense_strides(t.shape) for t in tensors):
        if info.name.startswith("convolution"):  # fake tensors know what each backend picks
            with torch_private.fake_tensors():
                return _by_meta(info, args, kwargs, None)
        results = _reordered(info, args, kwargs, tensors, results)
    return _retyped(info, args, tensors[0], results)


def masked_layout(info: OpInfo, args: tuple[Any, ...], result: Node) -> Layout:
    """Return the layout of a read through a mask, now that its shape is known."""
    strides = dense_strides(result.shape, (1, 0) if info.name == "nonzero" else None)
    if info.name == "index":  # its result follows the layout of its input
        x, indices = args
        before = next(axis for axis, index in enumerate(indices) if index is not None)
        places = torch.empty(result.shape[before], dtype=torch.int64, device="meta")
        twin = torch.empty_strided(x.shape, x.stride(), device="meta")
        strides = info.op(twin, [None] * before + [places] * indices[before].dim()).stride()
    return Layout(result.shape, strides, result.dtype)


def _layouts(returned: Any) -> tuple[Any, ...]:
    items = returned if isinstance(returned, (list, tuple)) else [returned]
    return tuple(
        Layout(tuple(item.shape), item.stride(), item.dtype) if isinstance(item, Tensor) else item
        for item in items
    )


def _by_meta(
    info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any], device: str | None
) -> tuple[Any, ...]:
    def twin(t: Tensor) -> Tensor:
        return torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=device or t.device)

    torch_private.prepare_meta_kernels()
    kwargs = kwargs | {name: None for name in ("generator", "pin_memory") if name in kwargs}
    placed = device and any(argument.name == "device" for argument in info.arguments)
    named = map_tensors(twin, kwargs) | ({"device": torch.device("meta")} if placed else {})
    return _layouts(info.op(*map_tensors(twin, args), **named))


def _reordered(
    info: OpInfo, args: Any, kwargs: dict[str, Any], tensors: list[Tensor], results: tuple[Any, ...]
) -> tuple[Any, ...]:
    """Mend the strides that meta kernels are known to get wrong."""
    name, (first, *rest) = info.name, results
    if name in _SAMPLED and tensors[0].numel():
        if name == "roll" and len(args) > 2 and args[2]:  # a whole turn takes another path
            turns = [min(shift % first.shape[axis], 1) for shift, axis in zip(args[1], args[2])]
            args = args[0], turns, args[2]
        samples = _by_sample(info, args, kwargs, fill=0)  # which is an index into any axis
        return tuple(
            replace(result, strides=_strides_like(small, result.shape))
            if result and small and len(small.shape) == len(result.shape)
            else result
            for result, small in zip(results, samples)
        )
    forward = name.removesuffix("_backward")
    x = tensors[0]
    if forward in _POOLS:
        x = x if forward == name else tensors[1]
        order = channels_last(4) if torch_private.suggests_channels_last(x) else None
        return tuple(replace(each, strides=dense_strides(each.shape, order)) for each in results)
    if forward in _MAY_KEEP_FORMAT and _keeps_format(forward, x.device):
        x = x if forward == name else tensors[1]  # a backward op takes the gradient first
    elif name not in _VENDOR_NORMS | _CONTIGUOUS and not ("upsample" in name and name == forward):
        return results
    last = name not in _CONTIGUOUS and torch_private.suggests_channels_last(x)
    order = channels_last(x.dim()) if last else None
    return first and replace(first, strides=dense_strides(first.shape, order)), *rest


@cache
def _keeps_format(name: str, device: torch.device) -> bool:
    if device.type == "cpu":
        return True
    space = [4] * (3 if name.endswith("3d") else 2)
    x = torch.zeros(2, *space, 8, dtype=torch.float32, device=device).movedim(-1, 1)
    with torch.no_grad(), suppress(NotImplementedError):
        return _MAY_KEEP_FORMAT[name](x).stride(1) == 1
    return False


def _retyped(info: OpInfo, args: Any, x: Tensor, results: tuple[Any, ...]) -> tuple[Any, ...]:
    """Mend the statistics that meta kernels return beside a result."""
    name, (first, *rest) = info.name, results
    name = "native_batch_norm" if name == "_native_batch_norm_legit" and len(args) > 6 else name
    if x.is_cpu and name in ("native_batch_norm", "native_layer_norm", "native_group_norm"):
        dtype = next((t.dtype for t in tensors_in(args[1:])), x.dtype)  # that of the parameters
        rest = [replace(statistic, dtype=dtype) for statistic in rest]
        if name == "native_batch_norm" and not args[5]:
            rest = [Layout((0,), (1,), dtype)] * 2
    if name == "_scaled_dot_product_flash_attention_for_cpu":  # 2.10's says float32 for float64 too
        rest = [replace(rest[0], dtype=wide(x.dtype))]
    return first, *rest


def _of_pointwise(
    info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Tensor]
) -> tuple[Any, ...]:
    shape = _broadcast([tensor.shape for tensor in tensors])
    if shape is None or (info.in_place and shape != tensors[0].shape):
        # Let PyTorch word the error. It checks shapes before it allocates.
        info.op(*map_tensors(lambda t: t.new_empty(()).expand(t.shape), args), **kwargs)
    assert shape is not None
    samples = _by_sample(info, args, kwargs, fill=1)  # which any type can be divided by
    return tuple(Layout(shape, _strides_like(small, shape), small.dtype) for small in samples)


def _by_sample(
    info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any], fill: int
) -> tuple[Any, ...]:
    """Run an op on two elements per axis: its own kernel picks the type and layout."""

    def sample(t: Tensor) -> Tensor:
        sizes = [min(n, 2) for n in t.shape]
        gaps = 1 if is_dense(t.shape, t.stride()) else 2
        dense = _strides_like(Layout(t.shape, t.stride(), t.dtype), sizes)
        memory = torch.full([gaps * max(prod(sizes), 1)], fill, dtype=t.dtype, device=t.device)
        return memory.as_strided(sizes, [s and gaps * d for s, d in zip(t.stride(), dense)])

    return _layouts(info.op(*map_tensors(sample, args), **map_tensors(sample, kwargs)))


def _strides_like(model: Layout, shape: Sequence[int]) -> tuple[int, ...]:
    order = sorted(range(len(shape)), key=lambda axis: (-model.strides[axis], -model.shape[axis]))
    return dense_strides(shape, order)


def _broadcast(shapes: list[torch.Size]) -> tuple[int, ...] | None:
    result: list[int] = []
    for shape in shapes:
        result[:0] = shape[: max(0, len(shape) - len(result))]
        for axis, n in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = n
            elif n not in (1, result[axis]):
                return None
    return tuple(result)
