"""Runs eager ops. They stay TensorFlow's own until memory is short or an input is virtual."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from ...dispatch.front_end import as_backward_pass
from ...dispatch.pytorch import torch_private
from ...dispatch.session import Session
from ..core import op_types, tf_private
from ..core.attributes import with_defaults
from ..core.kernel import Kernel
from ..core.op_types import Role
from ..core.tf_private import EagerTensor, tf
from ..core.values import Value
from ..interpreter.interpreter import joined
from ..interpreter.placement import Placement
from ..interpreter.random_ops import DRAWS, RandomStreams
from ..interpreter.special_ops import as_gather, run_special, shapes_of
from ..interpreter.virtual_tensor import VirtualTensor, hand_over, real, value_of
from ..ops import TRANSLATIONS
from ..resources import gpu, host_memory
from .routing import engine_of, smallest_concern

_FEW = 64  # An op on fewer elements is not worth a closer look.
# A layer's result may be this much larger than an image, which has few channels.
_GROWTH, _COLOURS = 16, 4


class EagerOps:
    def __init__(self, session: Session) -> None:
        self.session = session
        self._is_short = False  # From then on it stays so, or each step would fill the memory anew.
        self._streams = RandomStreams()
        self._has_layers = False  # Before the first, ops only make weights.
        self._unseen = 0  # These are the bytes that ops have read since memory was last measured.

    def wants(self, op_type: str, arguments: Sequence[Any]) -> bool:
        """Return whether an op should come to `run`. Every eager op passes here."""
        count, largest = 0, None
        for argument in arguments:
            kind = type(argument)
            if kind is EagerTensor or kind is np.ndarray:
                size = tf_private.count_of(argument) if kind is EagerTensor else argument.size
                if size > count:
                    count, largest = size, argument
            elif kind is VirtualTensor or (_is_nested(argument) and self.wants(op_type, argument)):
                return True
        if op_type not in TRANSLATIONS:
            return op_type in DRAWS and (self._is_short or bool(VirtualTensor.alive))
        grows = _may_be_large(op_type)
        if largest is None or (count < _FEW and not grows):
            return False
        dtype = largest.dtype
        nbytes = count * (dtype.size if type(largest) is EagerTensor else dtype.itemsize)
        if grows:
            nbytes *= _GROWTH if min(largest.shape[1:], default=0) <= _COLOURS else 2
        return self._is_pressed(op_type, nbytes)

    def retries(self, op_type: str, device: str = "") -> bool:
        """Return whether an op that TensorFlow has rejected might have run on a GPU."""
        return op_types.is_indexing(op_type) and "CPU" not in device and gpu.is_in_use(self.session)

    def run(self, op_type: str, inputs: Sequence[Any], attrs: Any, outputs: int) -> list[Any]:
        placement = Placement(self.session, engine_of(self.session))
        kernel = Kernel(op_type, with_defaults(op_type, attrs), outputs)
        role = op_types.role_of(op_type, tf_private.op_def(op_type).is_stateful)
        values = list(map(value_of, inputs))
        in_backward = torch_private.backward_pass() >= 0
        with joined(records=tf_private.is_recording()), placement.cpu_time.call():
            results: list[Any] | None = values
            if role is Role.SHAPE:
                results = shapes_of(op_type, values, kernel.attrs.get("out_type", tf.int32))
            elif op_type == "ResourceGather":
                results = _gather_from_variable(placement, kernel, *values)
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
        with joined(records=False):
            gradients = as_backward_pass(differentiate)
            if tf_private.is_recording():  # An outer tape knows them by their identity.
                return gradients
            most = engine_of(self.session).threshold
            return [real(each) if _size_of(each) <= most else each for each in gradients]

    def _is_pressed(self, op_type: str, nbytes: int) -> bool:
        is_large, is_layer = nbytes >= smallest_concern(self.session), op_types.is_layer(op_type)
        if not is_large and not is_layer:
            return False
        engine = engine_of(self.session)
        if not engine.backend.is_host and (op_types.is_spatial(op_type) or (is_layer and is_large)):
            return True
        if engine.forced:
            self._has_layers = self._has_layers or is_layer or tf_private.is_recording()
            return self._has_layers and is_large
        if self._is_short or not engine.backend.is_host:
            return self._is_short and is_large
        # What a tape holds in TensorFlow's memory never spills, so the engine takes over early.
        limit, self._unseen = engine.pool.limit, self._unseen + nbytes
        if self._unseen >= limit // 16:
            self._unseen = 0
            with self.session.working("an eager op"):
                if engine.pool.probe.used() + nbytes > limit // 2:
                    host_memory.trim(engine)
                    self._is_short = engine.pool.held + nbytes > limit // 2
        return self._is_short


def _gather_from_variable(
    placement: Placement, kernel: Kernel, handle: Value, indices: Value
) -> list[Value]:
    gather, axis = as_gather(kernel, indices)
    attrs = "dtype", gather.attrs["Tparams"]
    (table,) = tf_private.execute("ReadVariableOp", [handle.eager()], attrs, 1)
    return placement.run(gather, [value_of(table), indices, axis])


@cache
def _may_be_large(op_type: str) -> bool:
    return op_types.is_layer(op_type) or op_types.may_grow(op_type)


def _is_nested(argument: Any) -> bool:
    """Return whether an argument is a list that may hold tensors, unlike one of strides."""
    return type(argument) in (list, tuple) and bool(argument) and type(argument[0]) is not int


def _size_of(tensor: Any) -> int:
    value = tensor.fullres_value if type(tensor) is VirtualTensor else None
    return value.nbytes if isinstance(value, Value) else 0
