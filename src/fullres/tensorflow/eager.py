"""Runs eager ops. They stay TensorFlow's own until memory is short or an input is virtual."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from ..dispatch import torch_private
from ..dispatch.front_end import as_backward_pass
from ..dispatch.session import Session
from . import host_memory, op_types, tf_private
from .attributes import with_defaults
from .interpreter import joined, run_special, shapes_of
from .kernel import Kernel
from .op_types import Role
from .ops import TRANSLATIONS
from .placement import Placement
from .random_ops import DRAWS, Streams
from .routing import engine_of, smallest_concern
from .tf_private import EagerTensor, tf
from .values import Value
from .virtual_tensor import VirtualTensor, hand_over, real, value_of

_WIDEST_ITEM = 8  # bytes
_GROWTH = 16  # A first layer's result may be this much larger than its input.


class EagerOps:
    def __init__(self, session: Session) -> None:
        self.session = session
        self._is_short = False  # From then on it stays so, or each step would fill the memory anew.
        self._streams = Streams()
        self._has_layers = False  # Before the first, ops only make weights.
        self._unseen = 0  # These are the bytes that ops have read since memory was last measured.

    def wants(self, op_type: str, arguments: Sequence[Any]) -> bool:
        """Return whether an op should come to `run`. Every eager op passes here."""
        count = 0
        for argument in arguments:
            kind = type(argument)
            if kind is EagerTensor:
                count = max(count, tf_private.count_of(argument))
            elif kind is VirtualTensor:
                return True
            elif kind in (list, tuple) and argument and not isinstance(argument[0], (int, float)):
                if self.wants(op_type, argument):
                    return True
            elif hasattr(argument, "__array_interface__"):
                count = max(count, argument.size)
        if op_type not in TRANSLATIONS:
            return op_type in DRAWS and (self._is_short or bool(VirtualTensor.alive))
        if _may_be_large(op_type):
            return self._is_pressed(_GROWTH * _WIDEST_ITEM * count, op_types.is_layer(op_type))
        nbytes = _WIDEST_ITEM * count
        return nbytes >= smallest_concern(self.session) and self._is_pressed(nbytes, False)

    def run(self, op_type: str, inputs: Sequence[Any], attrs: Any, outputs: int) -> list[Any]:
        placement = Placement(self.session, engine_of(self.session))
        kernel = Kernel(op_type, with_defaults(op_type, attrs), outputs)
        role = op_types.role_of(op_type, tf_private.op_def(op_type).is_stateful)
        values = list(map(value_of, inputs))
        in_backward = torch_private.backward_pass() >= 0
        with joined(self.session, records=tf_private.is_recording()):
            results: list[Any] | None = values
            if role is Role.SHAPE:
                results = shapes_of(op_type, values, kernel.attrs.get("out_type", tf.int32))
            elif op_type in DRAWS:
                results = self._streams.draw(
                    placement,
                    kernel,
                    values,
                    lambda shape: placement.in_tensorflow(kernel, [shape])[0],
                ) or placement.in_tensorflow(kernel, values)
            elif role is not Role.FORWARD:
                results = run_special(placement, kernel, values) or placement.run(kernel, values)
            assert results is not None
            # Reading a small result would start a pass of its own, or make the host wait for a GPU.
            waits = in_backward or not placement.engine.backend.is_host
            return hand_over(placement, results, keeps_small=waits)

    def gradients(self, differentiate: Callable[[], list[Any]]) -> list[Any]:
        """Run a tape's backward pass, and return real tensors for the small gradients."""
        if not VirtualTensor.alive:
            return differentiate()
        with joined(self.session, records=False):
            gradients = as_backward_pass(differentiate)
            if tf_private.is_recording():  # An outer tape knows them by their identity.
                return gradients
            most = engine_of(self.session).comfortable
            return [real(each) if _size_of(each) <= most else each for each in gradients]

    def _is_pressed(self, nbytes: int, is_layer: bool) -> bool:
        if self._is_short:
            return True
        if not is_layer and nbytes < smallest_concern(self.session):
            return False
        engine = engine_of(self.session)
        if not engine.backend.is_host:
            return is_layer
        if engine.forced:
            self._has_layers = self._has_layers or is_layer or tf_private.is_recording()
            return self._has_layers and nbytes >= engine.large
        # What a tape holds in TensorFlow's memory never spills, so the engine takes over early.
        limit, self._unseen = engine.pool.limit, self._unseen + nbytes
        if self._unseen >= limit // 16:
            self._unseen = 0
            with self.session.working("an eager op"):
                if engine.pool.probe.used() + nbytes > limit // 2:
                    host_memory.trim(engine)
                    self._is_short = engine.pool.held + nbytes > limit // 2
        return self._is_short


@cache
def _may_be_large(op_type: str) -> bool:
    return op_types.is_layer(op_type) or op_types.may_grow(op_type)


def _size_of(tensor: Any) -> int:
    value = tensor.fullres_value if type(tensor) is VirtualTensor else None
    return value.nbytes if isinstance(value, Value) else 0
