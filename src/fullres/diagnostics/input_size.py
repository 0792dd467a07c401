"""Tells a layer's input from its weight, and finds the largest input of a network."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..dispatch.calls.op_info import OpCall
from .source_location import SourceLocation, caller_of, locate_op

# This gives the place of the input among an op's arguments. The weight follows it.
LAYERS = {"convolution": 0, "mm": 0, "addmm": 1}
_COLOURS = 4  # A tensor with this many channels at most may be an image.


class InputSize(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    nbytes: int
    origin: SourceLocation


def operands(call: OpCall) -> tuple[Tensor, Tensor]:
    """Return the input and the weight of one of `LAYERS`."""
    place = LAYERS[call.info.name]
    return call.args[place], call.args[place + 1]


class Inputs:
    """Finds the largest input of a run.

    An input is whatever the first layer after a backward pass reads, then and later. So is an image
    that any convolution reads, since a step may run several networks.
    """

    def __init__(self) -> None:
        self.largest: InputSize | None = None
        self._first: tuple[int, ...] | None = None  # This is the shape of that layer's weight.

    def begin_step(self) -> None:
        self._first = None

    def see(self, op: str, data: Tensor, weight: Tensor) -> None:
        convolves = op == "convolution"
        if self._first is None and (convolves or weight.requires_grad):
            # A product of small tensors passes unseen, so this one may come after the first.
            self._first = weight.shape if convolves or data.is_leaf else ()
        nbytes = data.numel() * data.itemsize
        if self.largest is not None and nbytes <= self.largest.nbytes:
            return
        is_image = convolves and data.shape[1] <= _COLOURS and not data.requires_grad
        if weight.shape == self._first or (is_image and torch.is_grad_enabled()):
            origin = caller_of(op) or locate_op(op)
            self.largest = InputSize(tuple(data.shape), data.dtype, nbytes, origin)
