"""Wraps the few functions through which TensorFlow runs every op, function and session."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import numpy as np

from ...compat.patch import wrapped
from ...dispatch.session import Session
from ..core import tf_private
from ..graph.session_copy import SCOPE
from ..interpreter.virtual_tensor import VirtualTensor, real
from ..resources import gpu, host_memory
from ..resources.read_ahead import Gate, holding_keras_back
from .eager import EagerOps
from .eager_variables import EagerVariables
from .functions import Function
from .keras_batch_norm import fusing_batch_norm
from .recurrent import replacing_cudnn
from .session_variables import SessionVariables
from .sessions import SessionCall


@contextmanager
def hooking(session: Session, loaded: int) -> Iterator[None]:
    """Route TensorFlow's work through the session for the length of the block.

    `loaded` is the memory that the process held before the budget and TensorFlow, or 0 if unknown.
    """
    host_memory.note_libraries(session, loaded)
    hooks, lingering = Hooks(session), Hooks.lingering
    lingering.close()
    with ExitStack() as stack:
        stack.enter_context(wrapped(*tf_private.REMOVE_FUNCTION, hooks.remove_function))
        stack.enter_context(wrapped(*tf_private.TRACE, hooks.trace))
        stack.enter_context(wrapped(*tf_private.TAPE_GRADIENT, hooks.tape_gradient))
        stack.enter_context(wrapped(*tf_private.PYTHON_CALLBACK, hooks.python_callback))
        stack.enter_context(wrapped(*tf_private.SESSION_RUN, hooks.session_run))
        stack.enter_context(wrapped(*tf_private.SESSION_CALLABLE, hooks.session_callable))
        stack.enter_context(wrapped(*tf_private.PARTIAL_RUN, hooks.unseen_run))
        stack.enter_context(wrapped(*tf_private.PREPARED_RUN, hooks.unseen_run))
        stack.enter_context(wrapped(*tf_private.SESSION_CLOSE, hooks.session_close))
        stack.enter_context(wrapped(*tf_private.GRAPH_EXPORT, _export_graph))
        stack.enter_context(holding_keras_back(session))
        stack.enter_context(host_memory.trimming(session))
        stack.enter_context(gpu.standing_in(session))
        stack.enter_context(replacing_cudnn(session))
        stack.enter_context(fusing_batch_norm(session))
        lingering.enter_context(wrapped(*tf_private.EXECUTE, hooks.execute))
        lingering.enter_context(wrapped(*tf_private.EXECUTE_FAST, hooks.execute_fast))
        lingering.enter_context(wrapped(*tf_private.SHAPE_SLICE, _shape_slice))
        for reader in tf_private.TENSOR_READERS:
            lingering.enter_context(wrapped(*reader, hooks.with_real_inputs))
        try:
            yield
        finally:
            hooks.close()


class _InPython(threading.local):
    is_running = False


class Hooks:
    """Each method takes the function that it wraps, and then that function's arguments."""

    # Virtual tensors can outlive their budget, and these hooks then go on to make them real.
    lingering: ClassVar[ExitStack] = ExitStack()

    def __init__(self, session: Session) -> None:
        self.session, self.eager = session, EagerOps(session)
        self._is_closed, self._callback = False, _InPython()
        self.variables = EagerVariables()
        self._in_sessions: WeakKeyDictionary[Any, SessionVariables] = WeakKeyDictionary()
        self._functions: dict[str, Function] = {}
        self._calls: WeakKeyDictionary[Any, dict[Any, SessionCall]] = WeakKeyDictionary()

    def close(self) -> None:
        for store in (self.variables, *self._in_sessions.values()):
            store.release_all()
        self.variables.variables.clear()
        self._in_sessions.clear()
        self._is_closed = True
        self._functions.clear()
        self._calls.clear()
        if not VirtualTensor.alive:
            Hooks.lingering.close()

    def execute_fast(self, original: Any, context: Any, op_type: str, *arguments: Any) -> Any:
        self.variables.before_op(op_type, arguments)
        if self._stands_aside():
            if any(map(_is_virtual, arguments)):
                raise tf_private.SlowPath
        elif self.eager.wants(op_type, arguments):
            raise tf_private.SlowPath
        try:
            return original(context, op_type, *arguments)
        except tf_private.KERNEL_ERRORS:
            if self._stands_aside() or not self.eager.retries(op_type):
                raise
        raise tf_private.SlowPath

    def execute(
        self, original: Any, context: Any, device: str, name: Any, inputs: Any, attrs: Any,
        outputs: int,
    ) -> Any:  # fmt: skip
        def natively(name: Any, inputs: Sequence[Any]) -> Any:
            return original(context, device, name, list(map(real, inputs)), attrs, outputs)

        text = name.decode() if isinstance(name, bytes) else name
        if self._stands_aside() or not all(map(tf_private.is_eager, inputs)):
            self.variables.before_op(text, inputs)
            return natively(name, inputs)
        if text not in self._functions:
            if tf_private.is_op(text):
                self.variables.before_op(text, inputs)
                if not self.eager.wants(text, inputs):
                    try:
                        return natively(name, inputs)
                    except tf_private.KERNEL_ERRORS:
                        if not self.eager.retries(text, device):
                            raise
                return self.eager.run(text, inputs, attrs, outputs)
            with Gate.of(self.session).paused():
                self._functions[text] = Function(self.session, text, self.variables)
        return self._functions[text](inputs, natively)

    def with_real_inputs(self, original: Any, *arguments: Any) -> Any:
        self.variables.before_op("Call", arguments)
        return original(*[list(map(real, a)) if type(a) is list else real(a) for a in arguments])

    def remove_function(self, original: Any, context: Any, name: Any) -> Any:
        self._functions.pop(name.decode() if isinstance(name, bytes) else name, None)
        return original(context, name)

    def trace(self, original: Any, *arguments: Any, **options: Any) -> Any:
        with Gate.of(self.session).paused(), host_memory.tracing(self.session):
            return original(*arguments, **options)

    def tape_gradient(self, original: Any, *arguments: Any, **options: Any) -> Any:
        if self._stands_aside() or not tf_private.tf.executing_eagerly():
            return original(*arguments, **options)
        return self.eager.gradients(lambda: original(*arguments, **options))

    def python_callback(self, original: Any, registry: Any, token: Any, *arguments: Any) -> Any:
        """Leave Python that a kernel calls, such as a data set's generator, to TensorFlow."""
        before, self._callback.is_running = self._callback.is_running, True
        gate = Gate.of(self.session)
        try:
            gate.before_call(token)
            results = original(registry, token, *arguments)
            gate.after_call(token, results)
            return list(map(real, results)) if type(results) is list else real(results)
        finally:
            self._callback.is_running = before

    def session_run(
        self, original: Any, tf_session: Any, options: Any, feeds: dict[Any, Any],
        fetches: list[Any], targets: list[Any], metadata: Any,
    ) -> Any:  # fmt: skip
        natively = partial(original, tf_session, options, feeds, fetches, targets, metadata)
        if self._stands_aside():
            return self.unseen_run(lambda _: natively(), tf_session)
        fed = dict(zip(map(tf_private.tensor_name, feeds), feeds.values()))
        names = tuple(map(tf_private.tensor_name, fetches))
        ops = tuple(map(tf_private.operation_name, targets))
        call = self._call_of(tf_session, tuple(fed), names, ops)
        return call(tf_session, list(fed.values()), options, metadata, natively)

    def session_callable(self, original: Any, tf_session: Any, options: Any) -> Any:
        """Serve Keras in graph mode, which prepares its calls of the session."""
        prepared = original(tf_session, options)
        feeds, fetches = (
            tuple(name if ":" in name else f"{name}:0" for name in names)
            for names in (options.feed, options.fetch)
        )
        if options.tensor_connection:
            return prepared

        def run(*arrays: Any, **more: Any) -> Any:
            natively = partial(prepared, *arrays, **more)
            if self._stands_aside():
                return natively()
            call = self._call_of(tf_session, feeds, fetches, tuple(options.target))
            return call(tf_session, list(map(np.asarray, arrays)), None, None, natively)

        return run

    def unseen_run(self, original: Any, owner: Any, *arguments: Any, **options: Any) -> Any:
        """Leave all of a session's variables to a call of which nothing is known."""
        if (store := self._in_sessions.get(tf_private.session_of(owner))) is not None:
            store.release_all()
        return original(owner, *arguments, **options)

    def session_close(self, original: Any, tf_session: Any) -> Any:
        self._calls.pop(tf_session, None)
        if (store := self._in_sessions.pop(tf_session, None)) is not None:
            store.variables.clear()
        return original(tf_session)

    def _call_of(self, tf_session: Any, *names: tuple[str, ...]) -> SessionCall:
        calls = self._calls.setdefault(tf_session, {})
        if names not in calls:
            store = self._in_sessions.setdefault(tf_session, SessionVariables(tf_session))
            calls[names] = SessionCall(self.session, store, *names)
        return calls[names]

    def _stands_aside(self) -> bool:
        return self._is_closed or self._callback.is_running


def _is_virtual(argument: Any) -> bool:
    if type(argument) in (list, tuple):
        return any(type(each) is VirtualTensor for each in argument)
    return type(argument) is VirtualTensor


def _shape_slice(original: Any, tensors: Sequence[Any], axis: int) -> Any:
    if not _is_virtual(tensors):
        return original(tensors, axis)
    return tf_private.tf.constant([tf_private.shape_of(tensor)[axis] for tensor in tensors])


def _export_graph(original: Any, *arguments: Any, **options: Any) -> Any:
    """Keep the ops that were added to a session's graph out of the files that describe it."""
    definition, version = original(*arguments, **options)
    for i in reversed(range(len(definition.node))):
        if definition.node[i].name.startswith(SCOPE):
            del definition.node[i]
    return definition, version
