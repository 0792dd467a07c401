"""Runs one op where it belongs: in the engine if it is large, and else in TensorFlow."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from math import inf, prod
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...diagnostics.source_location import standing_at
from ...dispatch.engine.engine import Engine
from ...dispatch.front_end import past_the_engine, register, take_over
from ...dispatch.session import Session
from ...errors import FullresError
from ...memory.oom import InternalOOM
from ...sizes import MIB
from ..core import op_types, tf_private
from ..core.attributes import TORCH_TYPES
from ..core.kernel import Kernel
from ..core.tf_private import tf
from ..core.values import Value
from ..ops import InvalidArgument, Translation, Untranslatable
from ..resources import host_memory
from ..resources.cpu_time import CpuTime

_NOTICEABLE = 1e-3  # seconds
_SIZED_BY = {"Fill": 0, "BroadcastTo": 1}  # This input is the shape of the result.
# Their gradients find the chosen elements by their bits, which a recomputation need not repeat.
_COMPARED = {"Max", "Min", "UnsortedSegmentMax", "UnsortedSegmentMin"}


Caller = Callable[[Translation, Any, list[Any]], Any]


def _call(translation: Translation, attrs: Any, arguments: list[Any]) -> Any:
    return translation(attrs, *arguments)


class Placement:
    """Serves one call of a function or a session, or all eager ops."""

    def __init__(self, session: Session, engine: Engine) -> None:
        self.session, self.engine, self.large = session, engine, large_size(engine)
        self.on_gpu = is_gpu(engine)
        self.cpu_time = CpuTime.of(engine)
        self.scalars: dict[Any, list[Value]] = {}  # results, by their ops and operands
        self.weights: set[tuple[int, ...]] = set()  # the shapes of the variables that were read
        # A session's writes share one call until their inputs are this large.
        self.batch_bytes = engine.pool.limit // (16 if engine.backend.is_host else 1)

    def is_activation(self, value: Value) -> bool:
        """Return whether a value is large, and is neither a weight nor a weight's gradient."""
        return value.nbytes >= self.large and value.shape not in self.weights

    def translates(self, kernel: Kernel, inputs: Sequence[Value], is_tail: bool = False) -> bool:
        """Return whether an op belongs in the engine. No layer depends on one that `is_tail`."""
        if kernel.translation is None or any(v.dtype not in TORCH_TYPES for v in inputs):
            return False
        picks = kernel.type.startswith("Gather") and self.on_gpu and inputs[0].tensor is None
        if picks and inputs[1].nbytes < self.large:
            return False  # A few rows of a table on the host are not worth its H2D copy.
        if op_types.is_layer(kernel.type) or any(map(self.is_activation, inputs)):
            return True
        if not is_tail and any(v.in_engine or v.nbytes >= self.large for v in inputs):
            return True
        if op_types.may_grow(kernel.type):
            dtype = kernel.torch_attrs.get("T") or TORCH_TYPES[inputs[0].dtype]
            return dtype.is_floating_point
        return self._broadcasts_widely(kernel, inputs)

    def run(self, kernel: Kernel, inputs: Sequence[Value]) -> list[Value]:
        if self.translates(kernel, inputs):
            return self.in_engine(kernel, inputs)
        return self.in_tensorflow(kernel, inputs)

    def in_engine(
        self, kernel: Kernel, inputs: Sequence[Value], call: Caller = _call
    ) -> list[Value]:
        """Run an op's translation, or TensorFlow's kernel if that does not cover the call."""
        try:
            return self.translate(kernel, inputs, call)
        except (FullresError, torch.OutOfMemoryError):
            raise
        except (Untranslatable, RuntimeError, IndexError, ValueError):
            if op_types.is_write(kernel.type):
                raise
            # If the arguments are at fault, TensorFlow says so in its own words.
        return self.in_tensorflow(kernel, inputs)

    def translate(
        self, kernel: Kernel, inputs: Sequence[Value], call: Caller = _call
    ) -> list[Value]:
        translation, count = kernel.translation, len(inputs)
        assert translation is not None
        static = [position % count for position in translation.static]
        shapes = [position % count for position in translation.shape_only]
        with standing_at(kernel.location):
            arguments = [
                value.array() if i in static else self.tensor_of(value, blank=i in shapes)
                for i, value in enumerate(inputs)
            ]
            if kernel.type in _COMPARED and torch.is_grad_enabled():
                self.evaluate(inputs[:1], kernel)
            try:
                results = call(translation, kernel.torch_attrs, arguments)
            except InvalidArgument as error:
                message = f"{kernel.name or kernel.type}: {error}"
                raise tf.errors.InvalidArgumentError(None, None, message) from None
        return [*map(Value.of_tensor, [results] if isinstance(results, Tensor) else results)]

    def in_tensorflow(self, kernel: Kernel, inputs: Sequence[Value]) -> list[Value]:
        """Run TensorFlow's own kernel on untiled tensors."""
        large = [value for value in inputs if self.is_activation(value)]
        moved = [value for value in large if value.in_engine]
        if large:
            self.make_room(kernel, sum(v.nbytes for v in moved) + max(v.nbytes for v in large))
        self.evaluate(inputs, kernel)
        try:
            with self.on_the_cpu(kernel, inputs):
                with standing_at(kernel.location if moved else None):
                    eager = [value.eager() for value in inputs]
                for value in moved:
                    value.leave_host()
                results = tf_private.execute(kernel.type, eager, kernel.flat_attrs, kernel.outputs)
        except tf.errors.InvalidArgumentError:
            if self.on_gpu and kernel.translation and op_types.is_indexing(kernel.type):
                with suppress(Untranslatable, KeyError):
                    return self.translate(kernel, inputs)
            raise
        return self.arrived(list(map(Value.of_eager, results)))

    @contextmanager
    def on_the_cpu(self, kernel: Kernel, inputs: Sequence[Value]) -> Iterator[None]:
        """Time an op of TensorFlow's with its D2H copies, but not the kernels before them."""
        if not self.engine.backend.is_host and any(value.in_engine for value in inputs):
            torch.cuda.current_stream(self.engine.device).synchronize()
        began = perf_counter()
        yield
        if self.on_gpu and (seconds := perf_counter() - began) > _NOTICEABLE:
            self.cpu_time.add(kernel.location, seconds)

    def make_room(self, kernel: Kernel, need: int) -> None:
        """Free `need` bytes for an op that TensorFlow runs untiled, or raise `BudgetError`."""
        with standing_at(kernel.location), self.session.working(kernel.type) as engine:
            if engine.backend.is_host and not engine.pool.make_room(need):
                raise InternalOOM(need)
            if not op_types.is_write(kernel.type):
                engine.observer.ran_untiled(kernel.type, need)

    def arrived(self, values: list[Value]) -> list[Value]:
        """Take over the large tensors that TensorFlow has just made, so that they can spill."""
        if self.engine.backend.is_host:
            for value in values:
                if self.is_activation(value) and not value.is_shared:
                    self.tensor_of(value)
        return values

    def evaluate(self, values: Sequence[Value], kernel: Kernel | None = None) -> None:
        """Compute in one pass those of the values that are still lazy."""
        if lazy := [v.tensor for v in values if v.in_engine and v.tensor is not None]:
            name, location = (kernel.type, kernel.location) if kernel else ("the results", None)
            with standing_at(location), self.session.working(name) as engine:
                engine.evaluate(lazy)

    def bring_to_host(self, values: Sequence[Value]) -> None:
        """Move values out of the engine as far as there is room, so that reading cannot fail."""
        pool = self.engine.pool
        room = min(pool.limit // 3, pool.capacity // 2) if self.engine.backend.is_host else inf
        for value in values:
            if value.in_engine and (room := room - value.nbytes) >= 0:
                value.leave_engine()

    def tensor_of(self, value: Value, blank: bool = False) -> Tensor:
        """Return a value on the engine's device. If `blank`, only its shape and type matter."""
        device = self.engine.device
        if value.tensor is not None and value.tensor.device == device:
            return value.tensor
        if blank:
            return self._blank(value)
        if value.nbytes < self.engine.storages.smallest and self._copy_past_the_engine(value):
            return self.tensor_of(value)
        tensor = value.host_tensor() if value.tensor is None else value.tensor
        is_activation = self.is_activation(value)
        if tensor.device != device:
            tensor = tensor.to(device, non_blocking=True)
        elif value.nbytes >= self.engine.storages.smallest:
            with self.session.working("an input") as engine:
                tensor = take_over(engine, tensor, is_activation, can_free=not value.is_shared)
        if value.is_shared and value.is_constant and value.nbytes >= self.large:
            return tensor  # It outlives this call, and would hold the device's memory.
        value.tensor = tensor
        if value.nbytes >= self.large and not value.is_shared and (is_activation or tensor.is_cpu):
            if tensor.is_cpu and not value.in_engine:
                host_memory.note_release(value.array())
            value.leave_host()
        return tensor

    def load_variable(self, value: Value) -> None:
        """Move a variable's value to the device, and let go of TensorFlow's copy."""
        with self.session.working("a variable") as engine:
            if value.nbytes <= engine.pool.room and self._copy_past_the_engine(value):
                register(engine, self.tensor_of(value), activation=False)
        self.tensor_of(value)
        value.leave_host()

    def _blank(self, value: Value) -> Tensor:
        """A replay makes none of these, so the engine only sees it if it has to make room."""
        dtype, device = TORCH_TYPES[value.dtype], self.engine.device
        with suppress(torch.OutOfMemoryError), past_the_engine():
            return torch.empty((), dtype=dtype, device=device).expand(value.shape)
        return torch.empty((), dtype=dtype, device=device).expand(value.shape)

    def _copy_past_the_engine(self, value: Value) -> bool:
        """Copy a host's value to a GPU, and return whether that was done.

        Only a graph's first run copies weights and constants, so its trace must not show that.
        """
        if value.tensor is None and not self.engine.backend.is_host:
            with suppress(torch.OutOfMemoryError), past_the_engine():
                value.tensor = value.host_tensor().to(self.engine.device, non_blocking=True)
                return True
        return False

    def _broadcasts_widely(self, kernel: Kernel, inputs: Sequence[Value]) -> bool:
        shape: Any = ()
        is_binary = len(inputs) == 2 and not (kernel.translation and kernel.translation.static)
        if kernel.type in _SIZED_BY:
            shape = inputs[_SIZED_BY[kernel.type]].array().ravel().tolist()
        elif is_binary and inputs[0].nbytes * inputs[1].nbytes >= self.large:
            try:
                shape = np.broadcast_shapes(inputs[0].shape, inputs[1].shape)
            except ValueError:
                return False
        return 4 * prod(shape) >= self.large and tuple(shape) not in self.weights


def is_gpu(engine: Engine) -> bool:
    """Return whether the engine has memory of its own, apart from TensorFlow's."""
    return not engine.backend.is_host


def large_size(engine: Engine) -> int:
    """Return the bytes from which a tensor is the engine's business."""
    return engine.large if engine.forced else min(engine.large, MIB)
