"""What an op would return, and how much memory it would take, without running it."""

import warnings
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..geometry import axis_order, channels_last, dense_strides, is_dense
from ..rules.registry import Layout
from ..rules.value import Value, wide
from ..rules.workspace import workspace
from . import internals
from .ops import Invocation, OpInfo, map_tensors, tensors_in

_CACHE_SIZE = 8192
_MASKED_READS = {"index", "masked_select"}
_VENDOR_NORMS = {"cudnn_batch_norm", "miopen_batch_norm"}
_KEEP_FORMAT = {
    "native_batch_norm", "native_group_norm", "channel_shuffle", "pixel_shuffle", "pixel_unshuffle",
    "reflection_pad2d", "reflection_pad3d", "replication_pad2d", "replication_pad3d",
    "max_unpool2d",
}  # fmt: skip


class Prediction(NamedTuple):
    results: tuple[Any, ...] | None  # None if unknown, and empty until a mask has been counted
    nbytes: int  # of the results
    need: int  # with the kernel's workspace
    error: Exception | None = None


_cache: dict[Any, Prediction] = {}


def predict(call: Invocation, exact: bool = False) -> Prediction:
    """Only with `exact` are the strides sure to be those of plain PyTorch."""
    info, args, kwargs = call.info, call.args, call.kwargs
    key = [info, exact, torch.get_default_dtype(), *_key(args, info.is_sized_by_floats)]
    if kwargs:
        key += [*kwargs, *_key(kwargs.values(), info.is_sized_by_floats)]
    found = _cache.get(frozen := tuple(key))
    if found is None:
        if len(_cache) >= _CACHE_SIZE:
            _cache.clear()
        found = _predict(info, args, kwargs, call.tensors, exact)
        if found.error is None:
            _cache[frozen] = found
    return found


def masked_layout(info: OpInfo, args: tuple[Any, ...], result: Value) -> Layout:
    """That of a read through a mask, now that its shape is known."""
    strides = dense_strides(result.shape, (1, 0) if info.name == "nonzero" else None)
    if info.name == "index":  # its result follows the layout of its input
        x, indices = args
        before = next(axis for axis, index in enumerate(indices) if index is not None)
        places = torch.empty(result.shape[before], dtype=torch.int64, device="meta")
        twin = torch.empty_strided(x.shape, x.stride(), device="meta")
        strides = info.op(twin, [None] * before + [places] * indices[before].dim()).stride()
    return Layout(result.shape, strides, result.dtype)


def _key(arguments: Any, by_value: bool) -> tuple[Any, ...]:
    key: list[Any] = []
    for argument in arguments:
        kind = type(argument)
        if kind is list or kind is tuple:
            simple = argument and type(argument[0]) is int
            key.append(tuple(argument) if simple else _key(argument, by_value))
        elif isinstance(argument, Tensor):
            dense = argument.layout is torch.strided and not argument.is_nested
            geometry = (argument.shape, argument.stride()) if dense else argument.numel()
            key.append((geometry, argument.dtype, argument.is_cpu))
        elif (kind is float and not by_value) or kind is torch.Generator or kind.__hash__ is None:
            key.append(kind)  # a learning rate changes at every step, and no shape with it
        else:
            key += (kind, argument) if kind in _BY_VALUE else (kind,)
    return tuple(key)


_BY_VALUE = {int, bool, float, str, torch.dtype, torch.device, torch.layout, torch.memory_format}


def _predict(
    info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Tensor], exact: bool
) -> Prediction:
    dense = [t for t in tensors if t.layout is torch.strided and not t.is_nested]
    inputs = sum(tensor.nbytes for tensor in dense)
    if len(dense) < len(tensors) or info.op.namespace not in ("aten", "torchvision"):
        return Prediction(None, 0, 2 * inputs)
    if not info.returns_tensors or info.name == "lift_fresh":  # which announces an existing tensor
        return Prediction(None, 0, 0)
    if info.is_foreach:
        made = (
            0
            if "norm" in info.name or info.in_place
            else sum(t.nbytes for t in tensors_in(args[:1]))
        )
        return Prediction(None, made, made)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if info.is_pointwise and tensors:
                results = _by_sample(info, args, kwargs, tensors)
            else:
                results = _by_meta(info, args, kwargs, tensors, exact)
    except Exception as error:
        masks = sum(8 * t.dim() * t.numel() for t in tensors if t.dtype == torch.bool)
        by_data = isinstance(error, NotImplementedError) or masks or _depends_on_data(info, error)
        counted = info.name == "nonzero" or (masks and info.name in _MASKED_READS)
        return Prediction(
            () if counted else None, 0, 2 * inputs + masks, None if by_data else error
        )
    made = sum(prod(r.shape) * r.dtype.itemsize for r in results if isinstance(r, Layout))
    if info.is_pointwise:  # on a CPU, operands of another type are converted whole
        dtype, copies = results[0].dtype, info.name in ("copy", "_to_copy")
        converted = [t.numel() for t in tensors if t.dtype not in (dtype, torch.bool)]
        extra = 0 if copies else dtype.itemsize * sum(converted)
    else:
        extra = 0 if info.overwrites else workspace(info.name, args, tensors, made)
    made = 0 if info.in_place else made
    return Prediction(results, made, made + extra)


def _depends_on_data(info: OpInfo, error: Exception) -> bool:
    tags = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
    indexing = info.name == "index" and isinstance(error, IndexError)
    return (bool(tags.intersection(info.op.tags)) and not indexing) or info.rule is None


def _layouts(returned: Any) -> tuple[Any, ...]:
    items = returned if isinstance(returned, (list, tuple)) else [returned]
    return tuple(
        Layout(tuple(item.shape), item.stride(), item.dtype) if isinstance(item, Tensor) else item
        for item in items
    )


def _by_meta(
    info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Tensor], exact: bool
) -> tuple[Any, ...]:
    kwargs = kwargs | {name: None for name in ("generator", "pin_memory") if name in kwargs}

    def call(device: str | None) -> tuple[Any, ...]:
        def twin(t: Tensor) -> Tensor:
            return torch.empty_strided(
                t.shape, t.stride(), dtype=t.dtype, device=device or t.device
            )

        placed = device and any(argument.name == "device" for argument in info.arguments)
        named = map_tensors(twin, kwargs) | ({"device": torch.device("meta")} if placed else {})
        return _layouts(info.op(*map_tensors(twin, args), **named))

    results = call("meta")
    # Meta kernels are quick, but know neither the layout a backend picks nor its empty results.
    usual = all(t.stride() == dense_strides(t.shape) for t in tensors if t.dim() > 3)
    if exact and info.name.startswith("convolution") and not usual:
        with internals.fake_tensors():
            return call(None)
    return _as_backend_does(info, args, tensors[0], results) if tensors and results else results


def _as_backend_does(
    info: OpInfo, args: Any, x: Tensor, results: tuple[Any, ...]
) -> tuple[Any, ...]:
    """Mends the meta kernels that are known to differ from the real ones."""
    name, (first, *rest) = info.name, results
    joins = name == "roll" and len(args) > 2 and args[2]  # along named axes it is a `cat`
    if name in _VENDOR_NORMS or (x.is_cpu and (name in _KEEP_FORMAT or joins)):
        order = channels_last(x.dim()) if internals.suggests_channels_last(x) else None
        first = replace(first, strides=dense_strides(first.shape, order))
    elif name == "log_sigmoid_forward" and x.is_cpu:
        first = replace(first, strides=dense_strides(first.shape))
    elif name == "binary_cross_entropy" and first.shape == x.shape:
        first = replace(first, strides=dense_strides(first.shape, axis_order(x.stride())))
    name = "native_batch_norm" if name == "_native_batch_norm_legit" and len(args) > 6 else name
    if x.is_cpu and name in ("native_batch_norm", "native_layer_norm", "native_group_norm"):
        dtype = next((t.dtype for t in tensors_in(args[1:])), x.dtype)  # that of the parameters
        rest = [replace(statistic, dtype=dtype) for statistic in rest]
        if name == "native_batch_norm" and not args[5]:
            rest = [Layout((0,), (1,), dtype)] * 2
    if name == "_scaled_dot_product_flash_attention_for_cpu":  # 2.10's says float32 for float64 too
        rest = [replace(rest[0], dtype=wide(x.dtype))]
    return first, *rest


def _by_sample(
    info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Tensor]
) -> tuple[Any, ...]:
    """Run a pointwise op on two elements per axis: its own kernel picks the type and layout."""
    shape = _broadcast([tensor.shape for tensor in tensors])
    if shape is None or (info.in_place and shape != tensors[0].shape):
        # Let PyTorch word the error. It checks shapes before it allocates.
        info.op(*map_tensors(lambda t: t.new_empty(()).expand(t.shape), args), **kwargs)
    assert shape is not None

    def sample(t: Tensor) -> Tensor:
        sizes = [min(n, 2) for n in t.shape]
        gaps = 1 if is_dense(t.shape, t.stride()) else 2
        order = sorted(range(t.dim()), key=lambda axis: (-t.stride()[axis], -t.shape[axis]))
        strides = [s and gaps * d for s, d in zip(t.stride(), dense_strides(sizes, order))]
        memory = torch.ones(gaps * max(prod(sizes), 1), dtype=t.dtype, device=t.device)
        return memory.as_strided(sizes, strides)

    results = []
    for small in _layouts(info.op(*map_tensors(sample, args), **map_tensors(sample, kwargs))):
        assert small is not None
        order = sorted(
            axis_order(small.strides), key=lambda a: (-small.strides[a], -small.shape[a])
        )
        results.append(Layout(shape, dense_strides(shape, order), small.dtype))
    return tuple(results)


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
