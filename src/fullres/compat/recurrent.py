"""Runs a recurrent layer on a few sequences at a time, if its whole batch would not fit.

The fused kernels hand an opaque workspace from the forward pass to the backward pass, which no rule
can cut into tiles. So the batch is split above autograd, and each part's workspace spills like any
other tensor. Every PyTorch version needs this.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor

from ..dispatch.pytorch import torch_private
from ..dispatch.session import Session
from ..ops.aten.workspace import RECURRENT_WORKSPACE
from .declaration import patch
from .patch import wrapped

_LAYERS = "lstm", "gru", "rnn_tanh", "rnn_relu"
_LARGEST_WHOLE, _LARGEST_PART = 1 / 4, 1 / 8  # as shares of the budget


@patch(
    "large recurrent layers",
    [*[f"{torch_private.LAYER_FUNCTIONS}.{name}" for name in _LAYERS], torch_private.BUILTIN_TABLE],
    "Their whole batch must fit in the budget.",
)
@contextmanager
def splitting_batches(session: Session) -> Iterator[None]:
    """Patch the functions behind `nn.LSTM`, `nn.GRU` and `nn.RNN` for a session."""
    owner = resolve_name(torch_private.LAYER_FUNCTIONS)
    with ExitStack() as patches:
        for name in _LAYERS:
            patches.enter_context(wrapped(owner, name, partial(_in_parts, session)))
            installed = getattr(owner, name)
            patches.enter_context(torch_private.known_to_torchscript(installed, f"aten::{name}"))
        yield


def _in_parts(session: Session, layer: Any, *args: Any, **kwargs: Any) -> Any:
    engine = session.idle_engine()
    if engine is None or kwargs or len(args) != 9 or torch_private.is_tracing():
        return layer(*args, **kwargs)
    is_packed = not isinstance(args[3], bool)  # then the sizes of its batches come second
    x, state, _, _, depth, dropout, training = args[0], *args[1 + is_packed : 7 + is_packed]
    states = [state] if isinstance(state, Tensor) else list(state)
    if x.device != engine.device or x.dim() != 3 - is_packed or not _is_fused(x, states, is_packed):
        return layer(*args)
    batch_axis = 0 if args[8] else 1
    batch = int(args[1][0]) if is_packed else x.shape[batch_axis]
    length = len(args[1]) if is_packed else x.shape[1 - batch_axis]
    width = RECURRENT_WORKSPACE * len(states[-1]) * max(states[-1].shape[-1], x.shape[-1])
    per_sequence, limit = max(1, length * width * x.itemsize), engine.pool.limit
    if batch * per_sequence <= limit * _LARGEST_WHOLE or any(s.shape[1] != batch for s in states):
        return layer(*args)
    size = max(1, int(limit * _LARGEST_PART / per_sequence))

    def call(inputs: list[Tensor], begun: list[Tensor], *options: Any) -> Any:
        begun = [s.contiguous() for s in begun]
        return layer(*inputs, begun[0] if isinstance(state, Tensor) else begun, *options)

    drops = training and dropout and depth > 1
    if drops and (is_packed or not x.is_cpu):
        return layer(*args)  # cuDNN draws the masks itself, and would draw others for parts
    if is_packed:
        return _split_packed(call, size, x, args[1], states, *args[3:])
    split = _layer_by_layer if drops else _split
    y, *ended = split(call, size, x.transpose(0, 1) if args[8] else x, states, *args[2:8])
    return y.transpose(0, 1) if args[8] else y, *ended


def _split(call: Any, size: int, x: Tensor, states: list[Tensor], *options: Any) -> list[Tensor]:
    """Run `size` sequences at a time. Time is the first axis of `x` and of the output."""
    parts = zip(*[tensor.split(size, 1) for tensor in (x, *states)])
    results = [call([part], begun, *options, False) for part, *begun in parts]
    return [torch.cat(pieces, 1) for pieces in zip(*results)]


def _layer_by_layer(
    call: Any, size: int, x: Tensor, states: list[Tensor], weights: list[Tensor], biased: bool,
    depth: int, dropout: float, *options: Any,
) -> list[Tensor]:  # fmt: skip
    """Split each layer of a stack, and draw the masks between them for the whole batch."""
    count, results = len(weights) // depth, []
    for level, begun in enumerate(zip(*[state.chunk(depth) for state in states])):
        own = weights[level * count : (level + 1) * count]
        x = torch.dropout(x, dropout, True) if level else x
        x, *ended = _split(call, size, x, list(begun), own, biased, 1, 0.0, *options)
        results.append(ended)
    return [x, *[torch.cat(levels) for levels in zip(*results)]]


def _split_packed(
    call: Any, size: int, x: Tensor, batch_sizes: Tensor, states: list[Tensor], *options: Any
) -> tuple[Tensor, ...]:
    """Pack `size` sequences at a time. The rows of `x` go by time, and then by sequence."""
    starts, places, results = batch_sizes.cumsum(0) - batch_sizes, [], []
    for first in range(0, int(batch_sizes[0]), size):
        sequences = torch.arange(first, first + size, device=batch_sizes.device)
        running = sequences < batch_sizes[:, None]
        places.append((starts[:, None] + sequences)[running].to(x.device))
        packed = [x.index_select(0, places[-1]), running.sum(1)[running[:, 0]]]
        results.append(call(packed, [s[:, first : first + size] for s in states], *options))
    outputs, *ended = zip(*results)
    y = torch.cat(outputs).index_select(0, torch.cat(places).argsort())
    return y, *[torch.cat(pieces, 1) for pieces in ended]


def _is_fused(x: Tensor, states: list[Tensor], is_packed: bool) -> bool:
    """Return whether the layer is one kernel. Other layers' parts are too small to spill."""
    if not x.is_cpu:
        return bool(torch.backends.cudnn.enabled)
    is_plain_lstm = len(states) == 2 and states[0].shape == states[1].shape
    has_kernel = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return is_plain_lstm and not is_packed and bool(has_kernel) and x.dtype != torch.float64
