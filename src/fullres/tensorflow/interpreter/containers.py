"""Tensor lists, tensor arrays, stacks and optionals, whose elements can stay in the engine.

Loops and branches keep their activations in these for the backward pass.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..core.attributes import VARIANT
from ..core.kernel import Kernel
from ..core.tf_private import tf
from ..core.values import Value
from .placement import Placement

Dims = list[int] | None  # with -1 for what is unknown
_INT32 = tf.int32.as_datatype_enum


@dataclass(frozen=True)
class TensorList:
    items: tuple[Any, ...]  # None stands for zeros.
    dims: Dims
    dtype: int


@dataclass(frozen=True)
class OptionalValue:
    items: tuple[Any, ...] | None


@dataclass(eq=False)
class TensorArray:
    """A tensor array or a stack of TensorFlow 1, which changes in place."""

    items: list[Any]
    dims: Dims = None
    dtype: int = 0
    clears: bool = False  # whether an element can be read only once
    gradients: "dict[bytes, TensorArray]" = field(default_factory=dict)
    shapes: dict[int, tuple[int, ...]] = field(default_factory=dict)  # shared with its gradients


class Containers:
    """Runs one op on containers. Its methods have the names of the op types."""

    def __init__(self, placement: Placement, kernel: Kernel) -> None:
        self.placement, self.kernel, self.attrs = placement, kernel, kernel.attrs

    def run(self, inputs: Sequence[Any]) -> list[Any] | None:
        """Return the op's results, or None if it is left to TensorFlow."""
        method: Callable[..., Any] | None = getattr(self, self.kernel.type, None)
        theirs = [isinstance(value, Value) and value.dtype == VARIANT for value in inputs[:1]]
        if method is None or (any(theirs) and self.kernel.type != "OptionalFromValue"):
            return None
        results = method(*inputs)
        return results if results is None or isinstance(results, list) else [results]

    def to_variant(self, value: Any) -> Value:
        """Return TensorFlow's own form of a list or an optional."""
        if isinstance(value, Value):
            return value
        if isinstance(value, OptionalValue):
            if value.items is None:
                return self._call("OptionalNone", [])
            items = list(map(self.to_variant, value.items))
            return self._call("OptionalFromValue", items, Toutput_types=[v.dtype for v in items])
        dtype, sizes = value.dtype, [_integers(_shape(value.dims)), _integers(len(value.items))]
        result = self._call("TensorListReserve", sizes, element_dtype=dtype, shape_type=_INT32)
        for i, item in enumerate(value.items):
            if item is not None:
                inputs = [result, _integers(i), self.to_variant(item)]
                result = self._call("TensorListSetItem", inputs, element_dtype=dtype)
        return result

    # Optionals

    def OptionalFromValue(self, *items: Any) -> Any:
        return OptionalValue(items)

    def OptionalNone(self) -> Any:
        return OptionalValue(None)

    def OptionalHasValue(self, optional: OptionalValue) -> Any:
        return Value.of_array(optional.items is not None, tf.bool)

    def OptionalGetValue(self, optional: OptionalValue) -> Any:
        return optional.items and list(optional.items)

    # Lists. What TensorFlow would reject is left to it, so that the error is its own.

    def EmptyTensorList(self, dims: Value, most: Value) -> Any:
        return TensorList((), _dims(dims), self.attrs["element_dtype"])

    def TensorListReserve(self, dims: Value, count: Value) -> Any:
        return TensorList((None,) * _number(count), _dims(dims), self.attrs["element_dtype"])

    def TensorListFromTensor(self, tensor: Value, dims: Value) -> Any:
        return TensorList(tuple(self._unstack(tensor)), list(tensor.shape[1:]), tensor.dtype)

    def TensorListLength(self, items: TensorList) -> Any:
        return _integers(len(items.items))

    def TensorListElementShape(self, items: TensorList) -> Any:
        return Value.of_array(_shape(items.dims), self.attrs["shape_type"])

    def TensorListPushBack(self, items: TensorList, item: Any) -> Any:
        return replace(items, items=(*items.items, item))

    def TensorListPopBack(self, items: TensorList, dims: Value) -> Any:
        last = self._filled(items, items.items[-1:], dims)
        return [replace(items, items=items.items[:-1]), *last] if last else None

    def TensorListGetItem(self, items: TensorList, index: Value, dims: Value) -> Any:
        i = _number(index)
        return self._filled(items, [items.items[i]], dims) if 0 <= i < len(items.items) else None

    def TensorListSetItem(self, items: TensorList, index: Value, item: Any) -> Any:
        i, old = _number(index), items.items
        if self.attrs.get("resize_if_index_out_of_bounds"):
            old += (None,) * (i + 1 - len(old))
        return replace(items, items=(*old[:i], item, *old[i + 1 :])) if 0 <= i < len(old) else None

    def TensorListResize(self, items: TensorList, size: Value) -> Any:
        return replace(items, items=(items.items + (None,) * _number(size))[: _number(size)])

    def TensorListStack(self, items: TensorList, dims: Value) -> Any:
        filled = self._filled(items, items.items, dims)
        return self._stack(filled) if filled else None

    def TensorListGather(self, items: TensorList, indices: Value, dims: Value) -> Any:
        chosen = indices.array().tolist()
        if not all(0 <= i < len(items.items) for i in chosen):
            return None
        filled = self._filled(items, [items.items[i] for i in chosen], dims)
        return self._stack(filled) if filled else None

    def ZerosLike(self, container: Any) -> Any:
        if isinstance(container, Value):
            return self._call("ZerosLike", [container], T=container.dtype)
        if container is None or container.items is None:
            return container
        return replace(container, items=tuple(map(self.ZerosLike, container.items)))

    def AddN(self, *terms: Any) -> Any:
        terms = tuple(term for term in terms if term is not None)
        if len(terms) < 2:
            return terms[0] if terms else None
        if any(isinstance(term, Value) for term in terms):
            values = list(map(self.to_variant, terms))
            return self._call("AddN", values, N=len(values), T=values[0].dtype)
        columns = zip(*[term.items for term in terms if term.items is not None], strict=True)
        return replace(terms[0], items=tuple(self.AddN(*column) for column in columns))

    # Stacks and arrays

    def StackV2(self, most: Value) -> Any:
        return TensorArray([])

    def StackPushV2(self, stack: TensorArray, item: Any) -> Any:
        stack.items.append(item)
        return item

    def StackPopV2(self, stack: TensorArray) -> Any:
        return stack.items.pop()

    def StackCloseV2(self, stack: TensorArray) -> Any:
        return []

    TensorArrayCloseV3 = StackCloseV2

    def TensorArrayV3(self, size: Value) -> Any:
        known = self.attrs["element_shape"]
        dims = known and [-1 if n is None else n for n in known]
        clears = self.attrs["clear_after_read"]
        return [TensorArray([None] * _number(size), dims, self.attrs["dtype"], clears), _flow()]

    def TensorArrayGradV3(self, array: TensorArray, flow: Value) -> Any:
        new = TensorArray([None] * len(array.items), array.dims, array.dtype, shapes=array.shapes)
        return [array.gradients.setdefault(self.attrs["source"], new), flow]

    def TensorArraySizeV3(self, array: TensorArray, flow: Value) -> Any:
        return _integers(len(array.items))

    def TensorArrayWriteV3(self, array: TensorArray, index: Value, item: Value, flow: Value) -> Any:
        self._write(array, _number(index), item)
        return flow

    def TensorArrayScatterV3(self, array: TensorArray, at: Value, items: Value, flow: Value) -> Any:
        for i, item in zip(at.array().tolist(), self._unstack(items)):
            self._write(array, i, item)
        return flow

    def TensorArraySplitV3(
        self, array: TensorArray, whole: Value, sizes: Value, flow: Value
    ) -> Any:
        attrs = {"num_split": sizes.shape[0], "T": whole.dtype, "Tlen": sizes.dtype}
        split = self.kernel.like("SplitV", sizes.shape[0], **attrs)
        for i, item in enumerate(self.placement.run(split, [whole, sizes, _integers(0)])):
            self._write(array, i, item)
        return flow

    def TensorArrayReadV3(self, array: TensorArray, index: Value, flow: Value) -> Any:
        return self._read(array, _number(index))

    def TensorArrayGatherV3(self, array: TensorArray, indices: Value, flow: Value) -> Any:
        if items := [self._read(array, i) for i in indices.array().tolist()]:
            return self._stack(items)
        return self._zeros([0, *(self.attrs["element_shape"] or array.dims or ())], array.dtype)

    def TensorArrayConcatV3(self, array: TensorArray, flow: Value) -> Any:
        items = [self._read(array, i) for i in range(len(array.items))]
        lengths = Value.of_array([item.shape[0] for item in items], tf.int64)
        if len(items) < 2:
            empty = [0, *(self.attrs["element_shape_except0"] or ())]
            return [items[0] if items else self._zeros(empty, array.dtype), lengths]
        attrs = {"N": len(items), "T": array.dtype, "Tidx": _INT32}
        return [self._call("ConcatV2", [*items, _integers(0)], **attrs), lengths]

    def _write(self, array: TensorArray, i: int, item: Value) -> None:
        array.items += [None] * (i + 1 - len(array.items))
        array.items[i], array.shapes[i] = self.AddN(array.items[i], item), item.shape

    def _read(self, array: TensorArray, i: int) -> Value:
        if not 0 <= i < len(array.items):
            message = f"Tried to read from index {i} but array size is: {len(array.items)}"
            raise tf.errors.InvalidArgumentError(None, None, message)
        item = array.items[i]
        if array.clears:
            array.items[i] = None
        shape = array.shapes.get(i, next(iter(array.shapes.values()), array.dims))
        return item or self._zeros(shape, array.dtype)

    def _filled(self, items: TensorList, chosen: Sequence[Any], dims: Value) -> list[Any] | None:
        """Return the chosen elements with zeros for the unset ones if their shape is known."""
        if all(item is not None for item in chosen):
            return list(chosen)
        shapes = [_dims(dims), items.dims, *[v.shape for v in items.items if isinstance(v, Value)]]
        known = [shape for shape in shapes if shape is not None]
        shape = [max(sizes) for sizes in zip(*known)]
        if not known or -1 in shape or items.dtype == VARIANT:
            return None
        zeros = self._zeros(shape, items.dtype)
        return [item or zeros for item in chosen]

    def _zeros(self, shape: Any, dtype: int) -> Value:
        inputs = [_integers(shape), Value.of_array(0, dtype)]
        return self._call("Fill", inputs, T=dtype, index_type=_INT32)

    def _stack(self, items: list[Value]) -> Value:
        return self._call("Pack", items, N=len(items), T=items[0].dtype, axis=0)

    def _unstack(self, tensor: Value) -> list[Value]:
        count = tensor.shape[0]
        unpack = self.kernel.like("Unpack", count, num=count, T=tensor.dtype, axis=0)
        return self.placement.run(unpack, [tensor]) if count else []

    def _call(self, op_type: str, inputs: list[Value], **attrs: Any) -> Value:
        return self.placement.run(self.kernel.like(op_type, **attrs), inputs)[0]


def elements(value: Any) -> list[Value]:
    """Return the tensors in a list or an optional, or else the value itself."""
    if isinstance(value, (TensorList, OptionalValue)):
        return [each for item in value.items or () for each in elements(item)]
    return [value] if isinstance(value, Value) else []


def _number(value: Value) -> int:
    return int(value.array())


def _integers(numbers: Any) -> Value:
    return Value.of_array(numbers, _INT32)


def _dims(value: Value) -> Dims:
    return value.array().tolist() if value.shape else None


def _shape(dims: Dims) -> Any:
    return -1 if dims is None else dims


def _flow() -> Value:
    return Value.of_array(0, tf.float32)
