"""An op's attributes and types, as TensorFlow's kernels and the translations take them."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from . import tf_private
from .tf_private import tf

_SHARED_TYPES = (
    "float16", "bfloat16", "float32", "float64", "complex64", "complex128", "bool", "uint8",
    "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64",
)  # fmt: skip
TORCH_TYPES: dict[int, torch.dtype] = {
    getattr(tf, name).as_datatype_enum: getattr(torch, name) for name in _SHARED_TYPES
}
TF_TYPES = {dtype: number for number, dtype in TORCH_TYPES.items()}
RESOURCE, VARIANT = tf.resource.as_datatype_enum, tf.variant.as_datatype_enum
REFERENCE = 100  # This is added to a type's number for a variable of TensorFlow 1.
_FIELDS = {"string": "s", "int": "i", "float": "f", "bool": "b"}

Attributes = dict[str, Any]  # with types as numbers, shapes as lists and functions as names


def attributes_of(op_type: str, protos: Mapping[str, Any]) -> Attributes:
    """Return all the attributes of a `NodeDef`, with their defaults."""
    attrs = dict(_defaults(op_type))
    for name, kind in _kinds(op_type).items():
        if name in protos:
            attrs[name] = _decode(protos[name], kind)
    return attrs


def with_defaults(op_type: str, flat: Sequence[Any] | None) -> Attributes:
    """Return all the attributes of an eager call, which alternates names and values."""
    given = zip(flat[::2], flat[1::2]) if flat else ()
    attrs = {**_defaults(op_type), **{name: value for name, value in given if value is not None}}
    # A kernel gets a real number as float32.
    return {k: float(np.float32(v)) if type(v) is float else v for k, v in attrs.items()}


def for_translation(op_type: str, attrs: Attributes) -> dict[str, Any]:
    """Return the attributes with text as `str` and types as `torch.dtype`."""
    kinds = _kinds(op_type)

    def convert(value: Any, kind: str) -> Any:
        if kind.startswith("list("):
            return [convert(each, kind[5:-1]) for each in value]
        if kind == "type":
            return TORCH_TYPES.get(getattr(value, "as_datatype_enum", value))
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    return {name: convert(value, kinds[name]) for name, value in attrs.items()}


def is_handle(dtype: int) -> bool:
    """Return whether tensors of this type stand for a variable, a queue or the like."""
    return dtype == RESOURCE or dtype > REFERENCE


def types_of(arguments: Iterable[Any], attrs: Attributes) -> list[list[int]]:
    """Return the types of the tensors in each of an op's inputs or outputs."""
    types = []
    for argument in arguments:
        if argument.type_list_attr:
            types.append(list(attrs[argument.type_list_attr]))
            continue
        dtype = attrs[argument.type_attr] if argument.type_attr else argument.type
        count = attrs[argument.number_attr] if argument.number_attr else 1
        types.append([dtype + REFERENCE * argument.is_ref] * count)
    return types


@cache
def _kinds(op_type: str) -> dict[str, str]:
    return {attr.name: attr.type for attr in tf_private.op_def(op_type).attr}


@cache
def _defaults(op_type: str) -> Attributes:
    return {
        attr.name: _decode(attr.default_value, attr.type)
        for attr in tf_private.op_def(op_type).attr
        if attr.HasField("default_value")
    }


def _decode(proto: Any, kind: str) -> Any:
    if kind.startswith("list("):
        kind = kind[5:-1]
        return [_to_python(each, kind) for each in getattr(proto.list, _FIELDS.get(kind, kind))]
    return _to_python(getattr(proto, _FIELDS.get(kind, kind)), kind)


def _to_python(value: Any, kind: str) -> Any:
    if kind == "shape":
        return None if value.unknown_rank else [d.size if d.size >= 0 else None for d in value.dim]
    return value.name if kind == "func" else value


def is_floating(attrs: Attributes) -> bool:
    """Return whether an op's data are floating-point numbers."""
    dtype = attrs.get("T") or attrs.get("Tparams") or attrs.get("dtype")
    return dtype is not None and tf.as_dtype(dtype).is_floating
