"""Runs a TensorFlow step one way, and collects what is to be compared."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import numpy as np
import torch

from ...compat.import_hooks import when_imported
from ...dispatch.pytorch import torch_private
from ...tensorflow.core.tf_private import tf
from ..dry_run.tensorflow_step import Recorded, TensorFlowStep
from .record import Observed, perturb

_KERAS = "keras", "tf_keras"


class TensorFlowRecorder:
    """Does for TensorFlow what `StepRecorder` does for PyTorch, and gives `finish` the result.

    Only Keras has a default type that can be widened to `float64` from outside.
    """

    def __init__(self, finish: Callable[[Observed], NoReturn], float64: bool, perturbed: bool):
        self._finish, self._float64, self._perturbed = finish, float64, perturbed
        self._step = TensorFlowStep(self._end, self._perturb, keeps_values=True)
        self._moved: dict[int, Any] = {}  # the variables, which stay alive for their ids

    def install(self) -> None:
        """Hook into TensorFlow for good, since the process ends with the step."""
        self._step.install()
        # TF32 keeps 10 bits, and each library rounds to them in its own way.
        tf.config.experimental.enable_tensor_float_32_execution(False)
        torch.backends.cudnn.allow_tf32 = False
        for name in _KERAS if self._float64 else ():
            when_imported(name, lambda keras: keras.backend.set_floatx("float64"))

    def _end(self, session: Any) -> NoReturn:
        buffers = [v for v in self._variables(session) if not v.trainable]
        values = [v.numpy() for v in buffers] if session is None else session.run(buffers)
        found = self._step.recorded(session)
        found += [
            Recorded("buffers", v.name.removesuffix(":0"), x) for v, x in zip(buffers, values)
        ]
        tensors: dict[str, dict[str, torch.Tensor]] = {"loss": {}, "gradients": {}, "buffers": {}}
        seen = Counter[tuple[str, str]]()
        for kind, name, value in found:
            seen[kind, name] += 1
            unique = name if seen[kind, name] == 1 else f"{name}#{seen[kind, name]}"
            tensors[kind][unique] = _tensor(value)
        # In a graph each random op has a stream of its own, and the gradients depend on those.
        streams = [_tensor(tf.random.uniform([4]).numpy())] if session is None else []
        self._finish(Observed(
            tensors=tensors, random_state=streams, largest_bytes=0, total_bytes=0, strategies=(),
            faked_cuda=False,
        ))  # fmt: skip

    def _variables(self, session: Any) -> list[Any]:
        graph = session and session.graph
        return [v for v in self._step.variables.values() if _graph_of(v) is graph]

    def _perturb(self, session: Any) -> None:
        if not self._perturbed:
            return
        weights = [v for v in self._variables(session) if v.trainable and id(v) not in self._moved]
        if session is not None:
            feeds = {
                weight.initializer.inputs[1]: _perturbed(value)
                for weight, value in zip(weights, session.run(weights))
            }
            session.run([weight.initializer for weight in weights], feeds)
        for weight in weights:
            with suppress(tf.errors.OpError):  # A function gives its new variables values late.
                if session is None:
                    weight.assign(_perturbed(weight.numpy()))
                self._moved[id(weight)] = weight


def _graph_of(variable: Any) -> Any:
    """Return the graph of a variable that lives in a session, and None for an eager one."""
    return getattr(getattr(variable, "handle", variable), "graph", None)


def _tensor(value: Any) -> torch.Tensor:
    array = np.array(value)
    with torch_private.below_the_mode():
        if array.dtype == tf.bfloat16.as_numpy_dtype:
            return torch.from_numpy(array.astype(np.float32)).bfloat16()
        return torch.from_numpy(array)


def _perturbed(value: Any) -> Any:
    return perturb(_tensor(value)).double().numpy().astype(value.dtype)
