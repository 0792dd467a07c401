"""The type of a tensor that is still in its file while no budget is there to see its ops."""

import copy
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from torch import Tensor

from ..calls.op_info import OpCall, info_of, map_tensors
from ..execute import quantile
from ..pytorch import torch_private
from . import unbounded


class FileTensor(Tensor):
    """Shows a lazy storage as a plain tensor would, and hands its ops to an engine.

    Inside a budget its results are plain tensors. Outside, those that stay lazy have this type.
    """

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if not all(
            issubclass(kind, FileTensor) or torch_private.is_plain_type(kind) for kind in types
        ):
            return NotImplemented
        info, is_watched = info_of(op), unbounded.is_watched()
        if info.is_composite:
            return quantile.expand(op, args, kwargs or {})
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
            keeps_type = info.name == "detach" or (not is_watched and unbounded.record_of(result))
            return as_file_tensor(result) if keeps_type else result

        call = OpCall(info, *map_tensors(unwrap, (args, kwargs or {})))
        if is_watched or not unbounded.is_involved(call):
            return map_tensors(rewrap, call.run(call.args))
        return map_tensors(rewrap, unbounded.run(call, None))

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        if not unbounded.record_of(self):
            return repr(as_plain(self))
        return f"tensor(<in a file>, size={tuple(self.shape)}, dtype={self.dtype})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def as_subclass(self, cls: Any) -> Any:
        kind = getattr(cls, "own_type", cls)
        is_lazy = (
            unbounded.record_of(self) and not unbounded.is_watched() and not self.requires_grad
        )
        if is_lazy and (kind is Tensor or kind is FileTensor):
            return as_file_tensor(self)
        if is_lazy and torch_private.is_plain_type(kind):
            return torch_private.alias_of_type(_in_a_file(kind), self, False)
        return _on_plain("as_subclass")(self, kind)


class _StandIn(type(Tensor)):  # type: ignore[misc]
    """Makes a type equal to its `own_type`, since transforms look up what to do by a sample's."""

    def __eq__(cls, other: object) -> bool:
        return cls.own_type is getattr(other, "own_type", other)

    def __hash__(cls) -> int:
        return hash(cls.own_type)


@cache
def _in_a_file(kind: type[Tensor]) -> type[Tensor]:
    """Return the lazy form of a library's subclass, such as torchvision's `Image`."""

    def torch_function(cls: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        own_types = tuple([getattr(each, "own_type", each) for each in types])
        return kind.__torch_function__(func, own_types, args, kwargs)

    def reduce(tensor: Tensor, protocol: Any) -> Any:
        values = unbounded.exposed(as_plain(tensor), "__reduce_ex__")
        return with_type(values, kind, vars(tensor)).__reduce_ex__(protocol)

    def deepcopy(tensor: Tensor, memo: dict[int, Any]) -> Tensor:
        return with_type(as_file_tensor(tensor).clone(), kind, copy.deepcopy(vars(tensor), memo))

    members = {"own_type": kind, "__module__": kind.__module__, "__reduce_ex__": reduce}
    members |= {"__torch_function__": classmethod(torch_function), "__deepcopy__": deepcopy}
    return _StandIn(kind.__name__, (FileTensor, kind), members)


def with_type(tensor: Tensor, kind: type[Tensor], attributes: dict[str, Any]) -> Tensor:
    result = tensor.as_subclass(kind)
    vars(result).update(attributes)
    return result


def as_plain(tensor: Tensor) -> Tensor:
    """Return a plain tensor that shows the same part of the same storage."""
    return torch_private.alias_of_type(Tensor, tensor, tensor.requires_grad)


def as_file_tensor(tensor: Tensor) -> Tensor:
    return torch_private.alias_of_type(FileTensor, tensor, False)


def read_whole(tensor: Tensor) -> Tensor:
    """Return a plain tensor with all the values in memory."""
    unbounded.materialize(tensor)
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
        resident = plain if unbounded.is_watched() else unbounded.exposed(plain, name)
        returned = getattr(resident, name)(*args, **kwargs)
        if returned is plain:
            return tensor
        return returned if resident is plain else read_only(returned)

    return method


for _name in (*torch_private.EXPORTS, *torch_private.PEEKS, *unbounded.READERS):
    if hasattr(Tensor, _name):
        setattr(FileTensor, _name, _on_plain(_name))
