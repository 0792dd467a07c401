"""The values that flow through a graph, on TensorFlow's side or on the engine's."""

from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...dispatch.front_end import in_this_thread
from . import tf_private
from .attributes import TF_TYPES, TORCH_TYPES
from .tf_private import tf

_BFLOAT16 = TF_TYPES[torch.bfloat16]
_FLOATING = {number for number, dtype in TORCH_TYPES.items() if dtype.is_floating_point}
_ITEM_SIZES = {number: dtype.itemsize for number, dtype in TORCH_TYPES.items()}


class Value:
    """A tensor that never changes. It is held in one form at first, and gains others on demand."""

    __slots__ = (
        "_array",
        "_eager",
        "dtype",
        "is_constant",
        "is_shared",
        "nbytes",
        "shape",
        "tensor",
    )

    def __init__(
        self, shape: tuple[int, ...], dtype: int, array: NDArray[Any] | None = None,
        eager: Any = None, tensor: Tensor | None = None,
    ) -> None:  # fmt: skip
        self.shape, self.dtype = shape, dtype
        self.nbytes = prod(shape) * _ITEM_SIZES.get(dtype, 0)
        self._array, self._eager, self.tensor = array, eager, tensor
        self.is_shared = False  # whether something else holds its memory, such as a variable
        self.is_constant = False  # whether later runs may see this very object again

    @staticmethod
    def of_eager(eager: Any, is_shared: bool = False) -> "Value":
        value = Value(tf_private.shape_of(eager), tf_private.type_of(eager), eager=eager)
        value.is_shared = is_shared
        return value

    @staticmethod
    def of_array(array: Any, dtype: Any, is_shared: bool = False) -> "Value":
        kind = tf.as_dtype(dtype)
        array = np.asarray(array, kind.as_numpy_dtype)
        value = Value(array.shape, kind.as_datatype_enum, array)
        value.is_shared = is_shared
        return value

    @staticmethod
    def of_tensor(tensor: Tensor) -> "Value":
        return Value(tuple(tensor.shape), TF_TYPES[tensor.dtype], tensor=tensor)

    @property
    def in_engine(self) -> bool:
        """Tell whether only the engine has it, which may not have computed it yet."""
        return self._eager is None and self._array is None

    @property
    def is_floating(self) -> bool:
        return self.dtype in _FLOATING

    def array(self) -> NDArray[Any]:
        """Return the values on the host. The caller must not write to them."""
        if self._array is None:
            eager = self._eager
            self._array = self.copy_to_host() if eager is None else tf_private.array_of(eager)
        return self._array

    def eager(self) -> Any:
        if self._eager is None:
            self._eager, self._array = tf_private.to_eager(self.array(), self.dtype), None
        return self._eager

    def host_tensor(self) -> Tensor:
        """Return a tensor on the host that shares the memory of TensorFlow's."""
        array = self.array()
        if not array.flags.writeable or min(array.strides, default=0) < 0:
            array = array.copy()  # PyTorch takes neither.
        if self.dtype == _BFLOAT16:
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)

    def leave_host(self) -> None:
        """Let go of TensorFlow's form, so that the engine's is the only one and can spill."""
        assert self.tensor is not None
        self._array = self._eager = None

    def leave_engine(self) -> None:
        self.array()
        self.tensor = None

    def copy_to_host(self) -> NDArray[Any]:
        """Return the values in an array that belongs to the caller."""
        if not self.in_engine:
            return self.array().copy()
        assert self.tensor is not None
        # It is always a copy, since memory that NumPy has seen can never spill again.
        with in_this_thread():
            copy = self.tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
            if self.dtype == _BFLOAT16:
                return copy.view(torch.int16).numpy().view(tf.bfloat16.as_numpy_dtype)
            return copy.numpy()


class Handle(NamedTuple):
    """A variable, a queue or the like that lives in a session, by the name of its tensor."""

    name: str


class Dead:
    """The type of `DEAD`, which stands for the values in a branch that is not taken."""


DEAD = Dead()
