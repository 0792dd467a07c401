"""Tells when a TensorFlow program has computed its first gradients, and collects them.

In eager code they are simply the results of a tape. In a graph, ops are added that copy them into
variables which the program knows nothing of. A call that fills those was a training step.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from ...compat.patch import wrap
from ...tensorflow.core import op_types, tf_private
from ...tensorflow.core.tf_private import tf
from ...tensorflow.graph.graph import read_session

_SCOPE = "fullres_record"


class Recorded(NamedTuple):
    kind: str  # "loss" or "gradients"
    name: str
    value: Any


class _Holder(NamedTuple):
    kind: str
    name: str
    handle: Any
    dtype: Any
    reads: tuple[Any, Any] | None  # A finalised graph takes no more ops, so these are made ahead.


class TensorFlowStep:
    """Calls `before` ahead of work that may belong to the step, and `after` once it has gradients.

    Both get the session, or None in eager execution. Without `keeps_values` nothing is copied.
    """

    def __init__(
        self, after: Callable[[Any], None], before: Callable[[Any], None] = lambda session: None,
        keeps_values: bool = False,
    ) -> None:  # fmt: skip
        self._before, self._after, self._keeps_values = before, after, keeps_values
        # These are the program's variables of floats, in the order in which it made them.
        self.variables: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._holders: list[_Holder] = []
        self._recorded: list[Recorded] = []
        self._is_step: dict[tuple[Any, ...], bool] = {}
        self.is_eager = False  # whether the last gradients came from a tape in eager code
        self._is_busy = False  # The callbacks run TensorFlow too.

    def install(self) -> None:
        """Hook into TensorFlow for good. A budget must have put in its own hooks before."""
        wrap(type(tf.Variable), "__call__", self._new_variable)
        wrap(tf.GradientTape, "gradient", self._tape_gradient)
        wrap(*tf_private.symbolic_gradients(), self._gradients)
        wrap(*tf_private.EXECUTE, self._execute)
        wrap(*tf_private.EXECUTE_FAST, self._execute_fast)
        wrap(*tf_private.SESSION_RUN, self._session_run)
        wrap(*tf_private.SESSION_CALLABLE, self._session_callable)

    def recorded(self, session: Any) -> list[Recorded]:
        """Return the losses and gradients that have been computed, as arrays."""
        holders = self._filled(session)
        if session is None:
            values = [tf.raw_ops.ReadVariableOp(resource=h.handle, dtype=h.dtype) for h in holders]
            values = [value.numpy() for value in values]
        else:
            values = session.run([h.reads[1] for h in holders if h.reads])
        return self._recorded + [Recorded(h.kind, h.name, v) for h, v in zip(holders, values)]

    def _filled(self, session: Any) -> list[_Holder]:
        if session is None:
            eager = [h for h in self._holders if h.reads is None]
            return [h for h in eager if tf.raw_ops.VarIsInitializedOp(resource=h.handle)]
        own = [
            (h, h.reads[0]) for h in self._holders if h.reads and h.handle.graph is session.graph
        ]
        return [h for (h, _), filled in zip(own, session.run([t for _, t in own])) if filled]

    def _call(self, callback: Callable[[Any], object], session: Any) -> None:
        if not self._is_busy:
            self._is_busy = True
            try:
                callback(session)
            finally:
                self._is_busy = False

    def _new_variable(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        variable = original(*args, **kwargs)
        # A strategy's variable has others as its `values`, and some kinds share another's handle.
        if variable.dtype.is_floating and not hasattr(variable, "values"):
            self.variables.setdefault(id(getattr(variable, "handle", variable)), variable)
        return variable

    def _tape_gradient(
        self, original: Any, tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any
    ) -> Any:
        return self._gradients(
            lambda *a, **k: original(tape, *a, **k), target, sources, *args, **kwargs
        )

    def _gradients(
        self, original: Any, target: Any, sources: Any, *args: Any, **kwargs: Any
    ) -> Any:
        gradients = original(target, sources, *args, **kwargs)
        flat = tf.nest.flatten(gradients)
        names = [_name_of(source) for source in tf.nest.flatten(sources)]
        places = [i for i, name in enumerate(names) if name and flat[i] is not None]
        if not places:  # A gradient penalty or a function's own backward pass asks for these.
            return gradients
        found = [Recorded("loss", "loss", loss) for loss in tf.nest.flatten(target)]
        found += [Recorded("gradients", names[i], flat[i]) for i in places]
        self.is_eager = tf.executing_eagerly()
        if self.is_eager:
            if self._keeps_values:
                self._recorded += [
                    r._replace(value=tf.convert_to_tensor(r.value).numpy()) for r in found
                ]
            self._call(self._after, None)
            return gradients
        with tf.name_scope(_SCOPE):
            copies = [self._copy(each) for each in (found if self._keeps_values else found[:1])]
        with tf.control_dependencies(copies):  # A session runs only what its fetches need.
            for i in places:
                flat[i] = tf.identity(flat[i])
        return tf.nest.pack_sequence_as(gradients, flat)

    def _copy(self, recorded: Recorded) -> Any:
        """Return an op that copies a tensor into a new variable."""
        value = tf.convert_to_tensor(recorded.value) if self._keeps_values else tf.zeros([])
        with tf.init_scope():
            name = f"{_SCOPE}_{len(self._holders)}"
            handle = tf.raw_ops.VarHandleOp(dtype=value.dtype, shape=None, shared_name=name)
            reads = None
            if not tf.executing_eagerly():
                filled = tf.raw_ops.VarIsInitializedOp(resource=handle)
                reads = filled, tf.raw_ops.ReadVariableOp(resource=handle, dtype=value.dtype)
        self._holders.append(_Holder(recorded.kind, recorded.name, handle, value.dtype, reads))
        return tf.raw_ops.AssignVariableOp(resource=handle, value=value)

    def _execute_fast(self, original: Any, *args: Any) -> Any:
        if tf_private.is_recording():
            self._call(self._before, None)
        return original(*args)

    def _execute(self, original: Any, context: Any, device: str, name: Any, *args: Any) -> Any:
        is_function = not tf_private.is_op(name.decode() if isinstance(name, bytes) else name)
        may_be_step = is_function and bool(self._holders) and _on_main_thread()
        if may_be_step or tf_private.is_recording():
            self._call(self._before, None)
        results = original(context, device, name, *args)
        if may_be_step:
            self._call(lambda _: self._filled(None) and self._after(None), None)
        return results

    def _session_run(
        self, original: Any, session: Any, options: Any, feeds: dict[Any, Any], fetches: list[Any],
        targets: list[Any], metadata: Any,
    ) -> Any:  # fmt: skip
        tensors = [tuple(map(tf_private.tensor_name, group)) for group in (feeds, fetches)]
        names = *tensors, tuple(map(tf_private.operation_name, targets))
        return self._in_session(
            session, names, lambda: original(session, options, feeds, fetches, targets, metadata)
        )

    def _session_callable(self, original: Any, session: Any, options: Any) -> Any:
        prepared = original(session, options)
        groups = options.feed, options.fetch
        tensors = [tuple(n if ":" in n else f"{n}:0" for n in group) for group in groups]
        names = *tensors, tuple(options.target)
        return lambda *args, **kwargs: self._in_session(
            session, names, lambda: prepared(*args, **kwargs)
        )

    def _in_session(self, session: Any, names: Sequence[Any], run: Callable[[], Any]) -> Any:
        if self._is_busy:
            return run()
        if (key := (id(session.graph), bool(self._holders), *names)) not in self._is_step:
            ops = read_session(session.graph, *names).ops
            # A graph that was read from a file has no copies, but its optimiser still shows.
            sign = _SCOPE if self._holders else "Apply"
            writes = [op for op in ops if op_types.is_write(op.type)]
            self._is_step[key] = any(sign in op.name or sign in op.type for op in writes)
        if not self._is_step[key]:
            return run()
        self._call(self._before, session)
        results = run()
        if not self._holders or self._filled(session):
            self._call(self._after, session)
        return results


def _name_of(source: Any) -> str:
    """Return the name of a variable of TensorFlow or Keras, or none for any other tensor."""
    if hasattr(source, "trainable"):
        return str(getattr(source, "path", source.name)).removesuffix(":0")
    op = getattr(source, "op", None)
    return op.name if op is not None and op.type in op_types.VARIABLES else ""


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
