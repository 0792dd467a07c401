"""The type of a tensor that is still in its file while no budget is there to see its ops."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from . import standby, torch_private
from .op_info import OpCall, info_of, map_tensors


class FileTensor(Tensor):
    """Shows a lazy storage as a plain tensor would, and hands its ops to an engine.

    Inside a budget its results are plain tensors. Outside, those that stay lazy have this type.
    """

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if not all(kind is cls or torch_private.is_plain_type(kind) for kind in types):
            return NotImplemented
        info, is_watched = info_of(op), standby.is_watched()
        if info.is_composite:
            return torch_private.call_decomposed(op, args, kwargs or {})
        aliases: list[tuple[Tensor, Tensor]] = []

        def unwrap(tensor: Tensor) -> Tensor:
            if not isinstance(tensor, FileTensor):
                return tensor
            aliases.append((as_plain(tensor), tensor))
            return aliases[-1][0]

        def rewrap(result: Tensor) -> Tensor:
            for alias, tensor in aliases:
                if result is alias:
                    torch_private.take_geometry(tensor, alias)
                    return tensor
            # `nn.Parameter` insists that `detach` keep the type.
            keeps_type = info.name == "detach" or (not is_watched and standby.record_of(result))
            return as_file_tensor(result) if keeps_type else result

        call = OpCall(info, *map_tensors(unwrap, (args, kwargs or {})))
        if is_watched or not standby.is_involved(call):
            return map_tensors(rewrap, call.run(call.args))
        return map_tensors(rewrap, standby.run(call, None))

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        if not standby.record_of(self):
            return repr(as_plain(self))
        return f"tensor(<in a file>, size={tuple(self.shape)}, dtype={self.dtype})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)


def as_plain(tensor: Tensor) -> Tensor:
    """Return a plain tensor that shows the same part of the same storage."""
    return torch_private.alias_of_type(Tensor, tensor, tensor.requires_grad)


def as_file_tensor(tensor: Tensor) -> Tensor:
    return torch_private.alias_of_type(FileTensor, tensor, False)


def read_whole(tensor: Tensor) -> Tensor:
    """Return a plain tensor with all the values in memory."""
    standby.materialize(tensor)
    return as_plain(tensor)


def read_only(array: Any) -> Any:
    """Lock an array that is a copy where a view was asked for, so that no write gets lost."""
    if isinstance(array, np.ndarray) and not array.flags.owndata:
        array.flags.writeable = False
    return array


def _on_plain(name: str) -> Callable[..., Any]:
    """Return a method that reads a tensor's values first, as no op tells the engine to."""

    def method(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        plain = as_plain(tensor)
        resident = plain if standby.is_watched() else standby.exposed(plain, name)
        returned = getattr(resident, name)(*args, **kwargs)
        if returned is plain:
            return tensor
        return returned if resident is plain else read_only(returned)

    return method


for _name in (*torch_private.EXPORTS, *torch_private.PEEKS, *standby.READERS, "as_subclass"):
    if hasattr(Tensor, _name):
        setattr(FileTensor, _name, _on_plain(_name))
