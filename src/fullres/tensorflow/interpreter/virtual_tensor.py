"""An eager tensor whose values the engine holds, for the large results that the program keeps."""

from typing import Any, ClassVar
from weakref import WeakValueDictionary

import numpy as np

from ...dispatch.front_end import in_this_thread
from ..core import tf_private
from ..core.attributes import VARIANT
from ..core.buffers import Exporter
from ..core.tf_private import EagerTensor, EagerTensorBase
from ..core.values import Value
from .containers import elements
from .placement import Placement
from .special_ops import as_one_tensor


class VirtualTensor(EagerTensorBase, Exporter):  # type: ignore[misc]
    """Python takes it for an `EagerTensor`. C++ does not, and so never reads memory that it lacks.

    The methods here are those that the real class has in C.
    """

    alive: ClassVar["WeakValueDictionary[int, VirtualTensor]"] = WeakValueDictionary()
    __class__ = property(lambda self: EagerTensor)  # type: ignore[assignment]
    device = backing_device = tf_private.CPU
    _handle_data = _tensor_shape = None
    is_packed = False
    buffer_error: BaseException | None = None

    def __init__(self, placement: Placement, value: Any) -> None:
        self.fullres_placement, self.fullres_value = placement, value
        self.fullres_id = tf_private.new_id()
        VirtualTensor.alive[self.fullres_id] = self

    @property
    def _id(self) -> int:
        return self.fullres_id

    def _shape_tuple(self) -> tuple[int, ...]:
        return getattr(self.fullres_value, "shape", ())

    def _rank(self) -> int:
        return len(self._shape_tuple())

    def _num_elements(self) -> int:
        return self.shape.num_elements()

    def _datatype_enum(self) -> int:
        value = getattr(self.fullres_value, "image", self.fullres_value)
        return value.dtype if isinstance(value, Value) else VARIANT

    def _numpy_internal(self) -> Any:
        return self._one_tensor().copy_to_host()[()]

    def numpy(self) -> Any:
        return self._numpy_internal()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        # NumPy comes here when the buffer has failed, and would swallow a Ctrl-C that did that.
        error, self.buffer_error = self.buffer_error, None
        if isinstance(error, KeyboardInterrupt):
            raise error
        return np.asarray(self._numpy_internal(), dtype)

    def __buffer__(self, flags: int) -> memoryview:
        return self._one_tensor().copy_to_host().data

    def __release_buffer__(self, view: memoryview) -> None:
        """Tell NumPy, by existing, that it must hold the view and not just the tensor."""

    def _summarize_value(self) -> str:
        return real(self)._summarize_value()

    def _copy_to_device(self, device: str) -> "VirtualTensor":
        return VirtualTensor(self.fullres_placement, self.fullres_value)

    def _prefer_custom_summarizer(self) -> bool:
        return False

    def _one_tensor(self) -> Value:
        with in_this_thread():
            return as_one_tensor(self.fullres_placement, self.fullres_value)


def value_of(tensor: Any) -> Any:
    """Return the value of an eager tensor that the program holds."""
    if type(tensor) is VirtualTensor:
        return tensor.fullres_value
    return Value.of_eager(tensor, is_shared=True)


def real(tensor: Any) -> Any:
    """Return a tensor that TensorFlow's C++ can read, with the same values."""
    if type(tensor) is not VirtualTensor:
        return tensor
    value = tensor._one_tensor()
    if value.in_engine and value.nbytes >= tensor.fullres_placement.large:
        return tf_private.to_eager(value.copy_to_host(), value.dtype)
    return value.eager()


def hand_over(placement: Placement, results: list[Any], keeps_small: bool = False) -> list[Any]:
    """Return eager tensors for the program. They are virtual where the engine holds large values.

    With `keeps_small`, they are so for small values too, which can then be computed later.
    """

    def stays(result: Any) -> bool:
        held = [v for v in elements(getattr(result, "image", result)) if v.in_engine]
        return any(keeps_small or value.nbytes >= placement.large for value in held)

    leaving = [result for result in results if not stays(result)]
    placement.evaluate([value for result in leaving for value in elements(result)])
    return [
        VirtualTensor(placement, result)
        if stays(result)
        else tf_private.new_identity(as_one_tensor(placement, result).eager())
        for result in results
    ]
