"""Holds every use of TensorFlow's private API. Releases are told apart by feature."""

import gc
import re
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from traceback import walk_stack
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

tf: Any = import_module("tensorflow")
_python: Any = import_module("tensorflow.python")
_tfe, _context, _core, _ops, _op_defs, _session, _c_api, _backprop, _scripts, _devices = (
    import_module(f"{_python.__name__}.{name}")
    for name in (
        "pywrap_tfe", "eager.context", "eager.core", "framework.ops", "framework.op_def_registry",
        "client.session", "client.pywrap_tf_session", "eager.imperative_grad", "ops.script_ops",
        "client.device_lib",
    )
)  # fmt: skip

Stack = Sequence[tuple[str, int]]  # files and lines, the outermost first
Stacks = Callable[[str, str], Stack]  # by the names of a function and of one of its ops

FunctionDef: Any = import_module("tensorflow.core.framework.function_pb2").FunctionDef
EagerTensor: Any = _ops.EagerTensor
EagerTensorBase: Any = _ops._EagerTensorBase  # in Python, around a handful of C methods
ResourceVariable: Any = import_module(
    f"{_python.__name__}.ops.resource_variable_ops"
).BaseResourceVariable
SlowPath: type[Exception] = _core._FallbackException  # makes an eager op go through `EXECUTE`
# What `EXECUTE` raises for a bad argument. Old releases have one class for all errors.
KERNEL_ERRORS: tuple[type[Exception], ...] = (
    _core._NotOkStatusException,
    tf.errors.InvalidArgumentError,
)
CPU = "/job:localhost/replica:0/task:0/device:CPU:0"

# What the hooks wrap, each as its owner and its name.
EXECUTE = _tfe, "TFE_Py_Execute"  # runs an eager op or a function on flat inputs
EXECUTE_FAST = _tfe, "TFE_Py_FastPathExecute"  # runs an eager op on its Python arguments
SHAPE_SLICE = _tfe, "TFE_Py_TensorShapeSlice"  # reads one extent of each tensor in a list
# The other functions that hand a tensor to C++. Old releases lack some.
TENSOR_READERS = [
    (_tfe, name)
    for name in (
        "TFE_Py_ExecuteCancelable", "TFE_ToDlpackCapsule", "TFE_DlpackDevice",
        "TFE_Py_PackEagerTensors", "TFE_Py_TensorShapeOnDevice",
    )
    if hasattr(_tfe, name)
]  # fmt: skip
REMOVE_FUNCTION = _tfe, "TFE_ContextRemoveFunction"
TRACE = import_module("tensorflow.python.framework.func_graph"), "func_graph_from_py_func"
TAPE_GRADIENT = _backprop, "imperative_grad"
PYTHON_CALLBACK = _scripts.FuncRegistry, "__call__"
SESSION_INIT = _session.BaseSession, "__init__"
SESSION_RUN = _session.BaseSession, "_call_tf_sessionrun"
SESSION_CALLABLE = _session.BaseSession, "_make_callable_from_options"
SESSION_CLOSE = _session.BaseSession, "close"
PARTIAL_RUN = _session.BaseSession, "_call_tf_sessionprun"
PREPARED_RUN = _session.BaseSession._Callable, "__call__"
GRAPH_EXPORT = _ops.Graph, "_as_graph_def"
LOCAL_DEVICES = _devices, "list_local_devices"
CONTEXT = _context.Context
VECTORISER = "tensorflow.python.ops.parallel_for.pfor"  # the module behind `tape.jacobian`
FOLD_BATCH_NORM = "_channel_flatten_input"  # its function that prepares a fused batch norm's input

_HOOKED = (
    EXECUTE, EXECUTE_FAST, SHAPE_SLICE, REMOVE_FUNCTION, TRACE, TAPE_GRADIENT,
    PYTHON_CALLBACK, SESSION_INIT, SESSION_RUN, SESSION_CALLABLE, GRAPH_EXPORT, LOCAL_DEVICES,
    SESSION_CLOSE, PARTIAL_RUN, PREPARED_RUN,
)  # fmt: skip
for _owner, _name in _HOOKED:
    getattr(_owner, _name)  # A release that lacks one is rejected at the import.

_execute, _session_run = getattr(*EXECUTE), getattr(*SESSION_RUN)
new_id: Callable[[], int] = _ops.uid  # by which a tape knows a tensor


# Eager execution


def _handle() -> Any:
    context = _context.context()
    context.ensure_initialized()
    return context._handle


def execute(name: str, inputs: Sequence[Any], attrs: Sequence[Any], outputs: int) -> list[Any]:
    """Run one op or function with TensorFlow's own CPU kernel, past the hooks and the tapes."""
    try:
        return _execute(_handle(), CPU, name, inputs, attrs, outputs) or []
    except _core._NotOkStatusException as status:
        raise _core._status_to_exception(status) from None


def to_eager(array: NDArray[Any], dtype: int) -> Any:
    _handle()
    return EagerTensor(array, CPU, dtype)


def new_identity(tensor: Any) -> Any:
    """Return a tensor with the same memory, which a tape takes for another one."""
    return tensor._copy_nograd(device_name=CPU)


def is_eager(tensor: Any) -> bool:
    return isinstance(tensor, EagerTensor)


def is_recording() -> bool:
    """Return whether a gradient tape is active in this thread."""
    return not _tfe.TFE_Py_TapeSetIsEmpty() and not _tfe.TFE_Py_TapeSetIsStopped()


def array_of(tensor: Any) -> NDArray[Any]:
    """Return an eager tensor's values, in its own memory if that is the host's."""
    values = tensor._numpy()
    return np.array(values, object) if isinstance(values, bytes) else np.asarray(values)


def shape_of(tensor: Any) -> tuple[int, ...]:
    return tensor._shape_tuple()


def type_of(tensor: Any) -> int:
    return tensor._datatype_enum()


def count_of(tensor: Any) -> int:
    return tensor._num_elements()


def variable_name(handle: Any) -> str | None:
    """Return a text that all the handles of one variable share, or None for another resource."""
    text = handle._summarize_value()
    found = re.search(r'name="(.*)", device=.*container="(.*)", type="[^"]*\bVar"', text)
    return found and f"{found[2]}/{found[1]}"


def handle_of(variable: Any) -> Any:
    return getattr(variable, "_handle", None)


def captured_by_datasets() -> list[Any]:
    """Return the tensors that the functions of all living data sets have captured."""
    if not has_started(_context.context()):
        return []
    kind = _module("data.ops.structured_function").StructuredFunctionWrapper
    functions = [getattr(each, "_function", None) for each in gc.get_referrers(kind)]
    return [tensor for each in functions for tensor in getattr(each, "captured_inputs", ())]


def variable_shape(handle: Any) -> tuple[Any, int] | None:
    """Return the shape proto and the type of the variable behind a handle, if it is known."""
    data = getattr(handle, "_handle_data", None)
    if data is None or len(data.shape_and_type) != 1:
        return None
    return data.shape_and_type[0].shape, data.shape_and_type[0].dtype


# Ops and functions


@cache
def op_def(op_type: str) -> Any:
    """Return the definition of an op type. It must exist, since the answer is kept."""
    return _op_defs.get(op_type)


def is_op(name: str) -> bool:
    """Tell the name of an op type from that of a function."""
    return not name.startswith("__") and _op_defs.get(name) is not None


def function_def(name: str) -> Any:
    return _context.context().get_function_def(name)


def add_function(definition: Any) -> Callable[[], None]:
    """Register a function for `execute`, and return a way to remove it."""
    _handle()
    context, name = _context.context(), definition.signature.name
    context.add_function_def(definition)
    return lambda: context.has_function(name) and context.remove_function(name)


def function_stacks() -> Stacks:
    """Return what looks up the stacks of the function being called, and of those inside it."""
    callers = (frame.f_locals.get("self") for frame, _ in walk_stack(None))
    kinds = "AtomicFunction", "_EagerDefinedFunction"
    called = next((c for c in callers if type(c).__name__ in kinds), None)
    graphs: WeakValueDictionary[str, Any] = WeakValueDictionary()
    unseen = [called] if called else []
    while unseen:
        function = unseen.pop()
        name = tf.compat.as_str(function.name)
        if name not in graphs and (graph := _graph_of(function)):
            graphs[name] = graph
            unseen += graph._functions.values()
    return lambda name, op: _stack_in(graphs.get(name), op)


def _graph_of(function: Any) -> Any:
    """Return the graph that a function was traced into. Newer releases would rebuild a lost one."""
    is_new = hasattr(function, "_cached_graph")
    return function._cached_graph if is_new else getattr(function, "graph", None)


def _stack_in(graph: Any, op: str) -> Stack:
    try:
        return stack_of(graph.get_operation_by_name(op)) if graph else ()
    except KeyError:
        return ()


# Graphs and sessions


def graph_function_def(graph: Any, name: str) -> Any:
    function = graph._get_function(name)
    return getattr(function, "cached_definition", None) or function.definition


def graph_function_stack(graph: Any, name: str, op: str) -> Stack:
    return _stack_in(_graph_of(graph._get_function(name)), op)


def creation_order(op: Any) -> int:
    return op._id


def stack_of(op: Any) -> Stack:
    """Return the frames outside TensorFlow. It would keep a whole stack, at 15 KiB for each op."""
    stack = op.traceback
    frames = stack.get_user_frames() if hasattr(stack, "get_user_frames") else stack or ()
    return [(frame.filename, frame.lineno) for frame in frames]


def tensor_name(output: Any) -> str:
    """Return the name of a tensor as `SESSION_RUN` is given it."""
    return f"{_c_api.TF_OperationName(output.oper)}:{output.index}"


operation_name: Callable[[Any], str] = _c_api.TF_OperationName


def session_run(
    session: Any, feeds: dict[str, Any], fetches: Sequence[str], targets: Sequence[str],
    options: Any = None, metadata: Any = None,
) -> list[Any]:  # fmt: skip
    """Run part of a session's graph, past the hooks. Tensors and ops are given by name."""
    tensor, op = session.graph.get_tensor_by_name, session.graph.get_operation_by_name
    session._extend_graph()
    return _session_run(
        session, options, {tensor(name)._as_tf_output(): value for name, value in feeds.items()},
        [tensor(name)._as_tf_output() for name in fetches], [op(name)._c_op for name in targets],
        metadata,
    )  # fmt: skip


def session_of(owner: Any) -> Any:
    """Return the session of a prepared call, or else the session itself."""
    return owner._session if isinstance(owner, PREPARED_RUN[0]) else owner


def extend_graph(graph: Any, definition: Any, inputs: dict[str, Any], scope: str) -> None:
    """Add ops under `scope`, also to a graph that is finalised."""
    with graph._lock:
        finalized, graph._finalized = graph._finalized, False
        try:
            with graph.as_default(), graph.name_scope(None), graph.control_dependencies(None):
                tf.graph_util.import_graph_def(definition, inputs, name=scope)
        finally:
            graph._finalized = finalized


# Keras 2

DATA_ADAPTERS = [
    f"{package}.engine.data_adapter" for package in ("keras", "keras.src", "tf_keras.src")
]


def first_batch_reader(module: Any) -> tuple[Any, str] | None:
    """Return the method that takes a generator's first batch, and puts it back."""
    adapter = getattr(module, "GeneratorDataAdapter", None)
    return (adapter, "_peek_and_restore") if hasattr(adapter, "_peek_and_restore") else None


def batch_loaders(module: Any) -> tuple[tuple[Any, str], list[tuple[Any, str]]] | None:
    """Return the method that sees each batch, and those that start the workers who load them."""
    kinds = [getattr(module, f"{name}Adapter", None) for name in ("GeneratorData", "KerasSequence")]
    if not all(hasattr(kind, "_handle_multiprocessing") for kind in kinds):
        return None
    return (kinds[0], "_standardize_batch"), [(kind, "_handle_multiprocessing") for kind in kinds]


# Devices


def default_config() -> Any:
    """Return the settings of a session that is given none."""
    return _context.context().config


def has_started(context: Any) -> bool:
    """Return whether eager execution has made its devices, which are fixed from then on."""
    return context._context_handle is not None


def holds_a_gpu() -> bool:
    context = _context.context()
    return has_started(context) and context.num_gpus() > 0


def physical_device(name: str, kind: str) -> Any:
    return _context.PhysicalDevice(name, kind)


def logical_device(name: str, kind: str) -> Any:
    return _context.LogicalDevice(name, kind)


def public_modules(name: str) -> list[Any]:
    """Return a module such as `raw_ops`, as each version of the API has it."""
    return list({getattr(api, name): None for api in (tf, tf.compat.v1, tf.compat.v2)})


def device_attributes(**fields: Any) -> Any:
    return _devices.device_attributes_pb2.DeviceAttributes(**fields)


# Dry runs. A budget needs none of these, so a release that lacks one is not rejected at the import.


def symbolic_gradients() -> tuple[Any, str]:
    """Return the function behind `tf.gradients` and the optimisers of TensorFlow 1."""
    return _module("ops.gradients_util"), "_GradientsHelper"


def file_functions() -> Any:
    """Return the module of C++ functions behind `tf.io.gfile`."""
    return _module("lib.io._pywrap_file_io")


def writers() -> list[tuple[Any, str, tuple[str, ...]]]:
    """Return the functions that write checkpoints and logs from C++, with their paths' names.

    Those that are given by position come first in a call.
    """
    return [
        (_module("ops.io_ops"), "save_v2", ("prefix",)),
        (_module("ops.gen_io_ops"), "merge_v2_checkpoints", ("prefixes", "destination_prefix")),
        (_module("ops.gen_summary_ops"), "create_summary_file_writer", ("", "logdir")),
    ]


def events_writer() -> tuple[Any, str]:
    """Return the class behind `FileWriter` of TensorFlow 1. It takes a prefix for its files."""
    return _module("client._pywrap_events_writer"), "EventsWriter"


def _module(name: str) -> Any:
    return import_module(f"{_python.__name__}.{name}")
