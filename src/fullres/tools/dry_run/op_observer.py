"""A dispatch mode that hands each op to a function. It can sit on top of a budget's mode."""

import os
from collections.abc import Callable
from typing import Any

from ...dispatch.calls.op_info import OpCall, info_of
from ...dispatch.pytorch import torch_private


def run(call: OpCall) -> Any:
    return call.info.op(*call.args, **call.kwargs)


def observing(
    on_op: Callable[[OpCall], Any], on_view: Callable[[OpCall], Any] = run
) -> torch_private.Mode:
    process = os.getpid()

    def handle(op: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if types and not all(map(torch_private.is_plain_type, types)):
            return NotImplemented
        if os.getpid() != process:  # a forked loader
            return op(*args, **kwargs)
        info = info_of(op)
        if info.is_composite:
            return mode.call_composite(op, args, kwargs)
        return (on_view if info.is_view else on_op)(OpCall(info, args, kwargs))

    mode = torch_private.Mode(handle)
    return mode
