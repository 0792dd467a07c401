"""Tensors in the mkldnn layout, whose opaque memory could neither be tiled nor spill.

Under a budget, `to_mkldnn` returns a wrapper that has that layout and keeps its elements in a
strided tensor. The layers of a convolutional network run on the strided tensors. Any other op gets
true mkldnn tensors, so the wrappers can do what those can, also after the budget has ended.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..ops.registry import aten
from .calls.op_info import info_of, map_tensors
from .pytorch import torch_private
from .storage.table import TRACKED, StorageTable

TO_MKLDNN = aten.to_mkldnn.default


class MkldnnTensor(Tensor):
    """A tensor that presents `strided` in the mkldnn layout."""

    strided: Tensor

    @staticmethod
    def __new__(cls, strided: Tensor) -> "MkldnnTensor":
        wrapper = torch_private.mkldnn_wrapper(cls, strided)
        wrapper.strided = strided
        return wrapper

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"{self.strided!r}.to_mkldnn()"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Leave the results' types alone: by default even `to_dense` would return this class."""
        with torch_private.without_torch_function():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        info = info_of(op)
        run = _on_strided if _has_strided_form(info.name, args) else _on_mkldnn
        returned = run(op, args, kwargs or {})
        if not info.in_place:
            return returned
        if isinstance(args[0], MkldnnTensor) and run is _on_mkldnn:
            args[0].strided.copy_(returned.to_dense())
        return args[0]


def is_wrapped(x: Tensor, storages: StorageTable | None) -> bool:
    """Return whether `x` is large, and on a device to which the budget does or may apply."""
    if x.layout is not torch.strided or (storages and storages.device != x.device):
        return False
    return x.nbytes >= (storages.smallest if storages else TRACKED)


def converted(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Return what `x.to_mkldnn(dtype)` does."""
    with torch_private.unseen():  # let PyTorch refuse a type, a rank or a device
        sample = TO_MKLDNN(x.new_zeros([1] * x.dim()), dtype)
    return MkldnnTensor(x.to(sample.dtype, memory_format=torch.contiguous_format, copy=True))


def _max_pool(x: Tensor, *options: Any) -> Tensor:
    return getattr(aten, f"max_pool{x.dim() - 2}d_with_indices")(x, *options)[0]


def _max_pool_backward(grad: Tensor, y: Tensor, x: Tensor, kernel: Any, *given: Any) -> Tensor:
    name = f"max_pool{x.dim() - 2}d_with_indices"
    options = kernel, *given, *([], [0], [1], False)[len(given) :]
    _, indices = getattr(aten, name)(x, *options)
    return getattr(aten, f"{name}_backward")(grad, x, *options, indices)


def _convolution(x: Tensor, weight: Tensor, bias: Any, padding: Any, *rest: Any) -> Tensor:
    stride, dilation, groups = rest
    return aten.convolution(x, weight, bias, stride, padding, dilation, False, [0], groups)


# For each op, its strided form if that is another op, and the place of the layer's input.
_FORMS: dict[str, tuple[Callable[..., Any] | None, int]] = {
    **dict.fromkeys(("convolution", "native_batch_norm", "avg_pool2d", "avg_pool3d"), (None, 0)),
    **dict.fromkeys(("add", "mul", "relu", "sigmoid", "tanh", "gelu", "_softmax"), (None, 0)),
    **dict.fromkeys(("clone", "copy", "detach", "alias", "zero"), (None, 0)),
    **dict.fromkeys(("convolution_backward", "native_batch_norm_backward"), (None, 1)),
    **dict.fromkeys(("avg_pool2d_backward", "avg_pool3d_backward"), (None, 1)),
    **dict.fromkeys(("threshold_backward", "gelu_backward"), (None, 1)),
    **dict.fromkeys(("mkldnn_max_pool2d", "mkldnn_max_pool3d"), (_max_pool, 0)),
    "mkldnn_max_pool2d_backward": (_max_pool_backward, 2),
    "mkldnn_max_pool3d_backward": (_max_pool_backward, 2),
    "mkldnn_adaptive_avg_pool2d": (aten._adaptive_avg_pool2d, 0),
    "mkldnn_adaptive_avg_pool2d_backward": (aten._adaptive_avg_pool2d_backward, 1),
    "mkldnn_convolution": (_convolution, 0),
    "_mkldnn_reshape": (lambda x, shape: x.clone().reshape(shape), 0),
    "_to_dense": (lambda x, dtype=None, masked=None: x.to(dtype or x.dtype, copy=True), 0),
}


def _has_strided_form(name: str, args: Any) -> bool:
    """A layer's backward op must take the path of its forward op, whose statistics it reads."""
    if name not in _FORMS or not isinstance(args[_FORMS[name][1]], MkldnnTensor):
        return False
    if name in ("add", "mul", "copy"):  # mkldnn neither broadcasts nor mixes layouts
        return isinstance(args[1], Tensor) and args[1].is_mkldnn and args[0].shape == args[1].shape
    if "convolution" in name:  # a weight that oneDNN has reordered may have an axis of groups
        x, weight = args[_FORMS[name][1] :][:2]
        return weight.dim() == x.dim()
    return True


def _on_strided(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    def strided(tensor: Tensor) -> Tensor:
        if isinstance(tensor, MkldnnTensor):
            return tensor.strided
        return tensor.to_dense() if tensor.is_mkldnn else tensor

    name = info_of(op).name
    returned = (_FORMS[name][0] or op)(*map_tensors(strided, args), **kwargs)
    if name == "_to_dense":
        return returned
    if isinstance(returned, Tensor):
        return MkldnnTensor(returned)
    first, *rest = returned  # the others are statistics, or the gradients of parameters
    return first if first is None else MkldnnTensor(first), *rest


def _on_mkldnn(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    def opaque(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, MkldnnTensor):
            return tensor
        tensor.strided.data_ptr()  # which makes it resident
        with torch_private.unseen():
            return tensor.strided.to_mkldnn()

    return op(*map_tensors(opaque, args), **map_tensors(opaque, kwargs))
