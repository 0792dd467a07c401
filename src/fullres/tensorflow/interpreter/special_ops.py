"""The ops that need no kernel: constants, shapes, merges and those on values of our own types."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from ..core import op_types
from ..core.kernel import Kernel
from ..core.op_types import Role
from ..core.tf_private import tf
from ..core.values import DEAD, Handle, Value
from ..graph.graph import constant_of
from ..graph.schedule import Instruction
from . import dilation
from .containers import Containers, OptionalValue, TensorList
from .dilation import Scattered
from .drawn import Drawn
from .placement import Placement


def run_special(placement: Placement, kernel: Kernel, inputs: list[Any]) -> list[Any] | None:
    """Run an op on containers or in a dilated convolution, and return its results.

    For any other op, turn each input into one tensor and return None.
    """
    if kernel.type == "EnsureShape" and hasattr(inputs[0], "shape"):
        is_met = tf.TensorShape(kernel.attrs["shape"]).is_compatible_with(inputs[0].shape)
        if is_met:
            return inputs
    if (
        inputs
        and type(inputs[0]) is Drawn
        and (results := inputs[0].fold(placement, kernel, inputs))
    ):
        return results
    inputs[:] = [value.value(placement) if type(value) is Drawn else value for value in inputs]
    are_tensors = all(type(value) in (Value, Handle) for value in inputs)
    if (not are_tensors or kernel.type == "SpaceToBatchND") and (
        results := dilation.fold(placement, kernel, inputs)
    ):
        return results
    is_container = op_types.role_of(kernel.type, False) is Role.CONTAINER
    if are_tensors and not is_container:
        return None
    if kernel.type != "StackPushV2":  # A stack only hands its elements back.
        inputs[:] = [
            as_one_tensor(placement, v, kernel) if isinstance(v, Scattered) else v for v in inputs
        ]
    is_container = is_container or any(isinstance(v, (TensorList, OptionalValue)) for v in inputs)
    if is_container and (results := Containers(placement, kernel).run(inputs)) is not None:
        return results
    inputs[:] = [as_one_tensor(placement, value, kernel) for value in inputs]
    return None


def as_one_tensor(placement: Placement, value: Any, kernel: Kernel | None = None) -> Any:
    """Return a value as one tensor, for an op or a caller that knows no other form."""
    if isinstance(value, Scattered):
        return dilation.unfold(placement, kernel or Kernel("Identity", {}, 1), value)
    if isinstance(value, (TensorList, OptionalValue)):
        return Containers(placement, kernel or Kernel("Identity", {}, 1)).to_variant(value)
    return value


def shapes_of(op_type: str, inputs: Sequence[Any], dtype: Any) -> list[Value]:
    """Return the results of `Shape` or one of its kin."""
    measure: Any = {"Size": prod, "Rank": len}.get(op_type, tuple)
    return [Value.of_array(measure(getattr(value, "shape", ())), dtype) for value in inputs]


def merge(inputs: list[Any]) -> list[Any]:
    for i, value in enumerate(inputs):
        if value is not DEAD:
            return [value, Value.of_array(i, np.int32)]
    return [DEAD, DEAD]


def constant(instruction: Instruction) -> list[Value]:
    op = instruction.op
    return as_constants([Value.of_array(constant_of(op), op.types[0], is_shared=True)])


def as_constants(values: list[Value]) -> list[Value]:
    for value in values:
        value.is_constant = True
    return values


def cached_shapes(instruction: Instruction, inputs: list[Any]) -> list[Value]:
    op, shapes = instruction.op, [getattr(value, "shape", ()) for value in inputs]
    kept = instruction.cached
    if kept is None or kept[0] != shapes:
        results = shapes_of(op.type, inputs, op.types[0])
        kept = instruction.cached = shapes, as_constants(results)
    return kept[1]


def as_gather(kernel: Kernel, indices: Value) -> tuple[Kernel, Value]:
    """Return the op that does to a variable's value what `ResourceGather` does, and its axis."""
    dtype, batch = tf.as_dtype(kernel.attrs["dtype"]).as_datatype_enum, kernel.attrs["batch_dims"]
    (axis,) = as_constants([Value.of_array(batch, tf.int32)])
    types = {"Tparams": dtype, "Tindices": indices.dtype, "Taxis": axis.dtype}
    return kernel.like("GatherV2", batch_dims=batch, **types), axis
