"""What an op would return, and how much memory it would take, without running it."""

import warnings
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...ops.aten.workspace import workspace
from ...ops.registry import SIZED_BY_DATA, Layout
from ...sizes import MIB
from .op_info import OpCall, OpInfo, tensors_in
from .strides import layouts_of
from .type_check import check_types

_CACHE_SIZE = 8192
_MASKED_READS = {"index", "masked_select"}


class Prediction(NamedTuple):
    results: tuple[Any, ...] | None  # None if unknown, and empty until a mask has been counted
    nbytes: int  # of the results
    need: int  # with the kernel's workspace
    error: Exception | None = None


_cache: dict[Any, Prediction] = {}


def predict(call: OpCall, exact: bool = False) -> Prediction:
    """Predict a call. Only with `exact` are the strides sure to be those of plain PyTorch."""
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
        elif kind is float and not by_value:
            # A learning rate changes at every step, and no shape with it. But a kernel may refuse
            # a number for its sign, or because the tensor's type cannot hold it.
            key += kind, (argument > 0) - (argument < 0) if abs(argument) <= 127 else repr(argument)
        elif kind is torch.Generator or kind.__hash__ is None:
            key.append(kind)
        else:
            key += (kind, argument) if kind in _BY_VALUE else (kind,)
    return tuple(key)


_BY_VALUE = {int, bool, float, str, torch.dtype, torch.device, torch.layout, torch.memory_format}


def _predict(
    info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Tensor], exact: bool
) -> Prediction:
    dense = [t for t in tensors if t.layout is torch.strided and not t.is_nested]
    inputs = sum(tensor.nbytes for tensor in dense)
    strided = len(dense) == len(tensors) and kwargs.get("layout") in (None, torch.strided)
    if not strided or info.op.namespace not in ("aten", "torchvision", "fullres"):
        return Prediction(None, 0, 2 * inputs)
    if not info.returns_tensors or info.name == "lift_fresh":  # which announces an existing tensor
        return Prediction(None, 0, 0)
    if info.rule in SIZED_BY_DATA:
        return Prediction((), 0, 2 * inputs + workspace(info.name, args, tensors, 0))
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
            results = layouts_of(info, args, kwargs, tensors, exact)
            if exact or inputs >= MIB:
                check_types(info, args, kwargs, tensors)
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
