"""Gives an op of the backward pass the line of the forward op that it differentiates.

Its own stack only shows `loss.backward()` or `trainer.train()`, which is the same for every layer.
"""

from dataclasses import replace

import torch

from ..dispatch.pytorch import torch_private
from .source_location import SourceLocation, locate_layer

_REMEMBERED = 1 << 14  # This many forward ops are more than a step defers.


class BackwardLines:
    """Remembers forward lines by the sequence number of their autograd node."""

    def __init__(self) -> None:
        self._newer: dict[int, SourceLocation] = {}
        self._older: dict[int, SourceLocation] = {}

    def locate(self, op: str) -> SourceLocation:
        """Return the line behind the running op."""
        if torch.is_grad_enabled():
            location = locate_layer(op)
            if len(self._newer) >= _REMEMBERED:
                self._older, self._newer = self._newer, {}
            self._newer.setdefault(torch_private.newest_autograd_node(), location)
            return location
        if running := torch_private.running_autograd_node():
            number, name = running
            forward = self._newer.get(number) or self._older.get(number)
            # An op that needs no gradient makes no node, and was filed under an earlier op's.
            if forward is not None and name.lower().startswith(forward.op.replace("_", "")):
                return replace(forward, op=op)
        return locate_layer(op)
