"""Runs code that was written for narrower floats in float64."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.overrides import TorchFunctionMode

from ...compat.patch import wrapped
from ...dispatch.calls.op_info import OpCall, map_tensors
from ..dry_run.op_observer import observing, run

_WIDER = dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), torch.float64)
_WIDER[torch.complex64] = torch.complex128
_CHECK_TYPES_FIRST = ("conv1d", "conv2d", "conv3d", "scaled_dot_product_attention")


def upcast(tensor: Tensor) -> Tensor:
    return tensor.to(_WIDER[tensor.dtype]) if tensor.dtype in _WIDER else tensor


@contextmanager
def in_float64() -> Iterator[None]:
    """Upcast every op's operands, and make casts to narrower floats do nothing.

    The caller must upcast the weights that already exist, or autograd narrows their gradients.
    """
    with ExitStack() as exits:
        exits.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float64)
        exits.enter_context(wrapped(GradScaler, "__init__", _idle_scaler))
        exits.enter_context(observing(_upcast_call))
        exits.enter_context(_UpcastBeforeChecks())
        yield


class _UpcastBeforeChecks(TorchFunctionMode):
    """Some functions compare their operands' types before any op reaches a dispatch mode."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in _CHECK_TYPES_FIRST:
            args, kwargs = map_tensors(upcast, (args, kwargs))
        return func(*args, **kwargs)


def _idle_scaler(initialise: Any, scaler: Any, /, *args: Any, **kwargs: Any) -> None:
    initialise(scaler, enabled=False)  # its kernels insist on float32


def _upcast_call(call: OpCall) -> Any:
    info = call.info
    if info.name in ("lift_fresh", "set", "resize", "copy") or info.is_foreach:
        return run(call)
    targets = info.targets(call.args, call.kwargs)
    if narrow := [target.dtype for target in targets if target.dtype in _WIDER]:
        # A tensor that came from outside keeps its type, so its operands take that type too.
        def cast(tensor: Tensor) -> Tensor:
            alike = tensor.dtype == _WIDER[narrow[0]] and all(tensor is not t for t in targets)
            return tensor.to(narrow[0]) if alike else tensor

        return info.op(*map_tensors(cast, call.args), **map_tensors(cast, call.kwargs))
    args = [_wider(argument) for argument in map_tensors(upcast, call.args)]
    kwargs = {name: _wider(item) for name, item in map_tensors(upcast, call.kwargs).items()}
    if info.name in ("_softmax", "_log_softmax"):
        args[2] = False  # `half_to_float`
    return info.op(*args, **kwargs)


def _wider(argument: Any) -> Any:
    return _WIDER.get(argument, argument) if isinstance(argument, torch.dtype) else argument
