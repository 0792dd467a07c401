"""Holds every use of PyTorch's private API. Versions are told apart by feature."""

import ctypes
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cache, partial
from importlib import import_module
from pkgutil import resolve_name
from traceback import walk_stack
from typing import Any
from weakref import ref

import torch
from torch import Tensor, UntypedStorage

from ...errors import FullresError
from ...ir.tiles import storage_of
from ...ops.registry import Layout

_C: Any = torch._C
# What the engine itself needs. Each patch in `compat` declares its own.
ENGINE_NEEDS = [
    *[f"torch._C.{name}" for name in (
        "_storage_address", "_current_graph_task_id", "_DisableTorchDispatch", "_DisableAutocast",
        "_AutoDispatchBelowADInplaceOrView", "_dispatch_has_kernel_for_dispatch_key",
        "_construct_storage_from_data_pointer", "_set_storage_data_ptr_access_error_msg",
        "_has_storage", "_TorchDispatchModeKey.FAKE", "_get_dispatch_mode", "_is_tracing",
        "_push_on_torch_dispatch_stack", "_pop_torch_dispatch_stack", "_DisableFuncTorch",
        "_SetExcludeDispatchKeyGuard", "_RestorePythonTLSSnapshot", "_storage_Use_Count",
        "_dynamo.eval_frame.set_code_exec_strategy", "_functorch.is_functorch_wrapped_tensor",
        "_current_autograd_node", "_autograd._get_sequence_nr", "_dispatch_has_kernel",
    )],
    *[f"torch.utils._python_dispatch.{name}" for name in (
        "TorchDispatchMode", "_get_current_dispatch_mode", "_get_current_dispatch_mode_stack",
    )],
    "torch.Tensor._use_count", "torch.autograd.Variable._execution_engine.queue_callback",
]  # fmt: skip
# With it a virtual storage keeps its size, and can take over any memory.
CAN_SWAP = hasattr(UntypedStorage, "_swap_data_ptr_") and hasattr(
    _C, "_clear_storage_data_ptr_access_error_msg"
)
_hide_from_collector = ctypes.PYFUNCTYPE(None, ctypes.py_object)(
    ("PyObject_GC_UnTrack", ctypes.pythonapi)
)
_STORAGE_HEAD = 64  # bytes of a `c10::StorageImpl`, up to the end of its flags
_RAW_READ = (
    "fullres holds this tensor's values outside memory, and code that a budget cannot see (C++, or "
    "a thread that began before the budget) tried to read them. Call `tensor.data_ptr()` first: "
    "that brings the tensor back for good."
)
_BLANK_READ = (
    "This tensor was made during fullres.estimate, which gives tensors a shape but no values. "
    "Compute it again."
)
# Python methods that reach a tensor's memory without dispatching an op.
EXPORTS = ("numpy", "data_ptr", "const_data_ptr", "__dlpack__", "__array__", "to_dlpack")
PEEKS = ("tolist", "untyped_storage", "apply_", "map_", "map2_")
STORAGE_GETTERS = ("untyped_storage",)
# In `torch.serialization`: what does the work once the file is open, and how it reads a storage.
SAVE, LOAD = "torch.serialization._save", "torch.serialization._load"
STORAGE_READERS = "cpu", "_write_file"
PRINTER = "torch._tensor_str._tensor_str"  # words a tensor's elements, with every mode turned off
INNER_CONVOLUTION = torch.ops.aten._convolution.default  # with four more arguments, for cuDNN
# The methods of a storage that reach its memory.
STORAGE_ACCESS = (
    "__getitem__", "__setitem__", "copy_", "fill_", "_byteswap",
    "_write_file", "_set_from_file", "_share_fd_cpu_", "_share_filename_cpu_", "_share_cuda_",
)  # fmt: skip
# These write TorchScript modules and ONNX graphs, and read the tensors in them from C++.
SCRIPT_WRITERS = [
    f"torch._C.{name}" for name in (
        "ScriptModule.save", "ScriptModule.save_to_buffer", "ScriptModule._save_for_mobile",
        "ScriptModule._save_to_buffer_for_mobile", "ScriptFunction.save",
        "ScriptFunction.save_to_buffer", "Graph._export_onnx",
    )
]  # fmt: skip
LAYER_FUNCTIONS = "torch._VF"  # where `nn.LSTM` and its kin look up their ops
COLLATORS = "torch.utils.data._utils.collate.default_collate_fn_map"  # by the type of a sample
COMPILER = "torch._dynamo"
# This is called, with the compiler, whenever compiled code is.
START_OF_COMPILED_CODE = "torch._dynamo.eval_frame._callback_from_stance"
# DDP's reducer allocates its buckets in these methods, and shows them in the next.
BUCKET_ALLOCATORS = [f"torch.distributed.Reducer.{n}" for n in ("__init__", "_rebuild_buckets")]
BUCKET_READER = "torch.distributed.Reducer._get_zeros_like_grad_buckets"
FUNCTION_MODE_NEEDS = [
    *[f"torch._C.{name}" for name in (
        "_push_on_torch_function_stack", "_pop_torch_function_stack", "_len_torch_function_stack",
        "_dispatch_tls_is_dispatch_key_included", "_autograd.SavedTensor.data",
    )],
    *[f"torch.overrides._get_current_function_mode{end}" for end in ("", "_stack")],
]  # fmt: skip
END_OF_INFERENCE_MODE = "torch._C._InferenceMode.__exit__"
EMPTY_CACHE = "torch._C._cuda_emptyCache"  # A build without CUDA has none.
COMPOSITE_NEEDS = "torch.library._scoped_library", "torch.ops.aten.cumprod_backward.default._op_dk"
BUILTIN_TABLE = "torch.jit._builtins._get_builtin_table"
PRINT_OPTIONS = "torch._tensor_str.PRINT_OPTS", "torch._tensor_str.printoptions"


def missing_names(names: Iterable[str]) -> list[str]:
    """Return those of these dotted names that the installed libraries lack."""
    missing = []
    for name in names:
        try:
            resolve_name(name)
        except (AttributeError, ImportError):
            missing.append(name)
    return missing


def require_names(names: Iterable[str]) -> None:
    """Raise `FullresError` unless PyTorch has all these."""
    if missing := missing_names(names):
        raise FullresError(
            f"fullres cannot run on PyTorch {torch.__version__}, which lacks {missing[0]}. "
            "It needs PyTorch 2.7 or later. If yours is newer, upgrade fullres."
        )


def check_support() -> None:
    require_names(ENGINE_NEEDS + ["torch._C._dynamo.guards._reinterpret_tensor"] * (not CAN_SWAP))


check_support()  # The lines below would fail with less to say.
_modes: Any = torch.utils._python_dispatch
_get_current_dispatch_mode = _modes._get_current_dispatch_mode
_get_current_dispatch_mode_stack = _modes._get_current_dispatch_mode_stack


class Mode(torch.utils._python_dispatch.TorchDispatchMode):
    """Hands every op to `handler(op, types, args, kwargs)`."""

    def __init__(self, handler: Callable[..., Any]) -> None:
        super().__init__()
        self.handler = handler
        hide_from_compiler(Mode.__torch_dispatch__)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # its wrapper would cost more per op than the rest of the mode

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.handler(func, types, args, kwargs or {})

    def is_innermost(self) -> bool:
        """Return whether this is the innermost mode in this thread."""
        return _get_current_dispatch_mode() is self

    @contextmanager
    def pushed(self) -> Iterator[None]:
        """Push the mode. Unlike `with self`, this changes nothing for other threads."""
        _C._push_on_torch_dispatch_stack(self)
        try:
            yield
        finally:
            _C._pop_torch_dispatch_stack(None)

    def call_composite(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Run an op's definition in terms of others, and see those. `decompose` goes too far."""
        with self.pushed():
            return call_decomposed(op, args, kwargs)

    def call_traced(self, args: Any) -> Any:
        """`torch.jit.trace` records a convolution only once its kernel calls `_convolution`, which
        is out of the tracer's sight under any mode. So call that, in its sight."""
        cudnn = torch.backends.cudnn
        flags = cudnn.benchmark, cudnn.deterministic, cudnn.enabled, True
        with self.pushed(), _C._SetExcludeDispatchKeyGuard(_C._dispatch_key_parse("Tracer"), False):
            return INNER_CONVOLUTION(*args, *flags)


def call_decomposed(op: Any, args: Any, kwargs: Any) -> Any:
    with resolving_conjugates():
        return op._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


@contextmanager
def replacing_composite(name: str, definition: Callable[..., Any]) -> Iterator[None]:
    """Make autograd expand an ATen op by another definition meanwhile, in every thread."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        for key in ("AutogradCPU", "AutogradCUDA"):  # a composite outranks their common alias
            if not _C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", key):
                library.impl(name, definition, key)
        yield


def is_under_a_mode() -> bool:
    """Return whether one of fullres's modes is active in this thread."""
    return any(isinstance(mode, Mode) for mode in _get_current_dispatch_mode_stack())


@contextmanager
def without_mode(mode: Mode | None) -> Iterator[None]:
    """Take it off this thread's stack for a while, if it is the innermost."""
    if mode is None or not mode.is_innermost():
        yield
        return
    _C._pop_torch_dispatch_stack(None)
    try:
        yield
    finally:
        _C._push_on_torch_dispatch_stack(mode)


def insert_outermost(mode: Mode) -> None:
    """Put a mode below all others of this thread, so that each of those can still be left."""
    _restack([mode, *[other for other in _get_current_dispatch_mode_stack() if other is not mode]])


def remove_mode(mode: Mode) -> None:
    """Take a mode off this thread's stack, wherever it is, if that is safe now.

    The end of inference mode puts back the dispatch keys of its start, and those of a mode that has
    gone would fail every op.
    """
    stack = _get_current_dispatch_mode_stack()
    if mode in stack and not torch.is_inference_mode_enabled() and backward_pass() < 0:
        _restack([other for other in stack if other is not mode])


def renew_dispatch_keys() -> None:
    """Make ops reach this thread's modes again, after a guard has put back older keys."""
    if not _C._dispatch_tls_is_dispatch_key_included(_C.DispatchKey.Python):
        _restack(_get_current_dispatch_mode_stack())


def is_the_only_mode(mode: Mode, function_mode: Any) -> bool:
    """Return whether this thread has no other modes, but for the one that sets a default device."""
    stack = torch.overrides._get_current_function_mode_stack()
    is_plain = all(m is function_mode or type(m).__name__ == "DeviceContext" for m in stack)
    return is_plain and _get_current_dispatch_mode_stack() == [mode] and backward_pass() < 0


def push_function_mode(mode: Any) -> None:
    _C._push_on_torch_function_stack(mode)


def pop_function_mode(mode: Any) -> bool:
    """Take a function mode off this thread's stack if it is the innermost, and say if it was."""
    if is_innermost := torch.overrides._get_current_function_mode() is mode:
        _C._pop_torch_function_stack()
    return is_innermost


def remove_function_mode(mode: Any) -> None:
    stack = [_C._pop_torch_function_stack() for _ in range(_C._len_torch_function_stack())]
    for other in reversed(stack):
        if other is not mode:
            push_function_mode(other)


def saved_tensors_of(node: Any) -> list[Tensor]:
    """Return what a node of autograd has saved, without calling any hook that would unpack it."""
    saved: list[Any] = []
    for name in [name for name in dir(type(node)) if name.startswith("_raw_saved_")]:
        with suppress(RuntimeError):  # A backward pass has freed them.
            found = getattr(node, name)
            saved += found if isinstance(found, tuple) else [found]
    contents = [getattr(each, "data", None) for each in saved]
    return [item for item in contents if isinstance(item, Tensor) and is_plain_type(type(item))]


def compiled_call() -> tuple[Any, Any, dict[str, Any]] | None:
    """Return the innermost compiled function that is being called, with its arguments."""
    for frame, _ in walk_stack(sys._getframe()):
        is_wrapper = frame.f_code.co_name in ("compile_wrapper", "_fn")
        is_wrapper = is_wrapper and frame.f_globals.get("__name__") == f"{COMPILER}.eval_frame"
        if is_wrapper and "callback" in (names := frame.f_locals):  # Disabled code has one too.
            return id(names["callback"]), names["args"], names["kwargs"]
    return None


def is_in_optimizer_step() -> bool:
    """Return whether this thread is in the `step` of any subclass of `torch.optim.Optimizer`."""
    return any(frame.f_code is _STEP_WRAPPER for frame, _ in walk_stack(sys._getframe()))


_STEP_WRAPPER = torch.optim.Optimizer.profile_hook_step(print).__code__


def is_in_compiled_code() -> bool:
    return compiled_call() is not None


def _restack(modes: list[Any]) -> None:
    for _ in _get_current_dispatch_mode_stack():
        _C._pop_torch_dispatch_stack(None)
    for mode in modes:
        _C._push_on_torch_dispatch_stack(mode)


def unseen() -> AbstractContextManager[None]:
    """Let ops pass no mode meanwhile, while autograd and autocast work as usual."""
    return _C._DisableTorchDispatch()


@contextmanager
def resolving_conjugates() -> Iterator[None]:
    """Let ops heed lazy conjugation and negation, which PyTorch turns off in a mode's handler.

    A kernel that is written in terms of other ops would otherwise lose each `conj` in it.
    """
    keys = _C.DispatchKey
    with (
        _C._SetExcludeDispatchKeyGuard(keys.Conjugate, False),
        _C._SetExcludeDispatchKeyGuard(keys.Negative, False),
    ):
        yield


def without_torch_function() -> AbstractContextManager[None]:
    """Meanwhile no subclass's `__torch_function__` is called."""
    return _C.DisableTorchFunctionSubclass()


def is_faking() -> bool:
    """Return whether ops make tensors without values, as they do in `torch.export`."""
    return _C._get_dispatch_mode(_FAKE) is not None


_FAKE = _C._TorchDispatchModeKey.FAKE


def is_tracing() -> bool:
    return _C._is_tracing()


def hide_from_compiler(function: Callable[..., Any]) -> None:
    """Keep `torch.compile` out of a function and all that it calls, at no cost per call."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def print_limits() -> tuple[float, int]:
    """Return the size above which a tensor is summarised, and the elements shown at each end."""
    return torch._tensor_str.PRINT_OPTS.threshold, torch._tensor_str.PRINT_OPTS.edgeitems


def summarising() -> AbstractContextManager[None]:
    return torch._tensor_str.printoptions(threshold=0)


@contextmanager
def below_the_mode() -> Iterator[None]:
    """Enter the state in which the mode's handler runs, for engine work that starts elsewhere."""
    with (
        _C.DisableTorchFunction(),
        _C._DisableTorchDispatch(),
        _C._DisableAutocast(),
        _C._DisableFuncTorch(),
        _C._AutoDispatchBelowADInplaceOrView(),
    ):
        yield


@contextmanager
def above_the_mode(mode: Mode) -> Iterator[None]:
    """Restore the state in which the program runs, for its code that cuts into `mode`'s handler."""
    with ExitStack() as restored:
        with suppress(RuntimeError):  # No op is being dispatched, so nothing has been changed.
            restored.enter_context(_C._RestorePythonTLSSnapshot())
        if not is_under_a_mode():
            restored.enter_context(mode.pushed())
        yield


def zeros_like_buckets(reducer: Any) -> None:
    """Make DDP's reducer call `zeros_like` on each of its buckets."""
    reducer._get_zeros_like_grad_buckets()


def kernel_settings() -> tuple[Any, ...]:
    """Return quickly what `torch.backends` tells kernels. The values serve to be compared."""
    return tuple([read() for read in _setting_readers()])


@cache
def _setting_readers() -> list[Callable[[], Any]]:
    names = ["cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic", "mkldnn_enabled"]
    names += [f"cublas_allow_{kind}_reduced_precision_reduction" for kind in ("fp16", "bf16")]
    if not hasattr(_C, "_get_fp32_precision_getter"):
        names += ["cudnn_allow_tf32", "float32_matmul_precision"]
        return [torch.get_default_dtype, *[getattr(_C, f"_get_{name}") for name in names]]
    kinds = [(backend, op) for backend in ("cuda", "mkldnn") for op in ("conv", "matmul")]
    precisions = [partial(_C._get_fp32_precision_getter, *kind) for kind in kinds]
    return [torch.get_default_dtype, *[getattr(_C, f"_get_{name}") for name in names], *precisions]


def stream_reader(device: torch.device) -> Callable[[], object]:
    """Return a quick function whose result tells this thread's current streams apart."""
    if device.type == "cuda" and hasattr(_C, "_cuda_getCurrentRawStream"):
        return partial(_C._cuda_getCurrentRawStream, device.index)
    return object


def empty_pinned_cache() -> None:
    """Give the pinned memory that PyTorch keeps for reuse back to the system."""
    if hasattr(_C, "_host_emptyCache"):
        _C._host_emptyCache()


def schema_of(op: Any) -> Any:
    return op._schema


def kernel_of(op: Any) -> Callable[..., Any]:
    """Return the quickest function that calls the op."""
    return _BINDINGS.get(op, op._op) if type(op) is torch._ops.OpOverload else op


# Frequent ops whose own bindings take the schema's arguments, and parse them in half the time.
_BINDINGS = {
    getattr(torch.ops.aten, name).default: getattr(_C._VariableFunctions, name)
    for name in (
        "detach", "convolution", "cudnn_batch_norm", "native_layer_norm", "addmm", "mm", "bmm",
        "relu", "relu_", "tanh", "sigmoid", "cat", "t",
    )
}  # fmt: skip


def is_composite(op: Any) -> bool:
    """Return whether an op is defined only in terms of others, which autograd would expand."""
    if not _C._dispatch_has_kernel(op.name()):
        return False
    keys = ("CompositeImplicitAutograd", "CPU", "CUDA", "CompositeExplicitAutograd")
    has = [_C._dispatch_has_kernel_for_dispatch_key(op.name(), key) for key in keys]
    return has[0] and not any(has[1:])


def mkldnn_wrapper(kind: type, like: Tensor) -> Any:
    """Return an instance of a subclass that has the mkldnn layout, and no elements of its own."""
    options = {"dtype": like.dtype, "device": like.device, "layout": vars(torch)["_mkldnn"]}
    return Tensor._make_wrapper_subclass(kind, like.shape, **options)


@contextmanager
def known_to_torchscript(function: Any, op: str) -> Iterator[None]:
    """Make TorchScript compile calls of a Python function as calls of `op`."""
    table = torch.jit._builtins._get_builtin_table()
    table[id(function)] = op
    try:
        yield
    finally:
        del table[id(function)]


def is_refused_read(error: Exception) -> bool:
    """Return whether C++ raised this because it reached for the memory of a virtual storage."""
    return _RAW_READ in str(error)


def is_plain_type(kind: type) -> bool:
    """Return False for subclasses that handle ops themselves, and call plain ones in turn."""
    return kind.__torch_dispatch__ is _C._disabled_torch_dispatch_impl  # type: ignore[attr-defined]


def is_transformed(tensor: Tensor) -> bool:
    """Return whether its storage, if it has one, does not simply hold its values."""
    if not _C._has_storage(tensor) or tensor._is_zerotensor():  # those have a size but no memory
        return True
    return _C._functorch.is_functorch_wrapped_tensor(tensor)


def suggests_channels_last(tensor: Tensor) -> bool:
    """Ask C++ about the layout, since Python's twin can disagree about axes of length one."""
    formats = torch.channels_last, torch.channels_last_3d
    return any(torch.ops.aten.is_strides_like_format(tensor, kind) for kind in formats)


def storage_key(tensor: Tensor) -> int:
    """Return a number that identifies a tensor's storage, or zero if it has none."""
    return _storage_address(tensor) if _has_storage(tensor) else 0


def key_of(storage: UntypedStorage) -> int:
    return storage._cdata


def storage_size(tensor: Tensor) -> int:
    return storage_of(tensor).nbytes() if _has_storage(tensor) else 0


_storage_address: Any = _C._storage_address
strided_storage_key = _storage_address  # Quicker than `storage_key`, but raises without one.
_has_storage = _C._has_storage
no_dispatch: Any = getattr(_C, "_DisableTorchDispatch", None)


def alias_of_type(kind: type[Tensor], tensor: Tensor, requires_grad: bool) -> Tensor:
    """Return a tensor of that type which shows the same part of the same storage."""
    with _C._DisableTorchDispatch():
        return Tensor._make_subclass(kind, tensor, requires_grad)


def take_geometry(tensor: Tensor, alias: Tensor) -> None:
    """Give a tensor the storage, shape and strides that an op in place has given its alias."""
    geometry = alias.shape, alias.stride(), alias.storage_offset()
    with below_the_mode(), torch.no_grad():
        if storage_key(tensor) != storage_key(alias):
            tensor.set_(alias)  # type: ignore[call-overload]
        elif geometry != (tensor.shape, tensor.stride(), tensor.storage_offset()):
            tensor.as_strided_(*geometry)


def become(tensor: Tensor, other: Tensor) -> None:
    """Exchange two tensors but for their identity and attributes. C++ must hold neither."""
    tensor.__class__, other.__class__ = type(other), type(tensor)
    _C._swap_tensor_impl(tensor, other)


def base_of(tensor: Tensor) -> Tensor | None:
    with _C.DisableTorchFunction():
        return tensor._base


def holders_of(tensor: Tensor) -> int:
    """Return how many views and other C++ objects hold a tensor."""
    return tensor._use_count() - 1  # type: ignore[attr-defined]


def tensors_of_storage(storage: UntypedStorage) -> int:
    return _C._storage_Use_Count(storage._cdata) - 1


def name_of_op(item: Any) -> tuple[str, str, str] | None:
    """Return the namespace, name and overload of an op, or None for any other object."""
    if isinstance(item, torch._ops.OpOverloadPacket):
        namespace, _, name = item._qualified_op_name.partition("::")
        return namespace, name, ""
    if isinstance(item, torch._ops.OpOverload):
        return item.namespace, item._opname, item._overloadname
    return None


# Returns the number of the backward pass that this thread is in, or -1.
backward_pass: Callable[[], int] = _C._current_graph_task_id


def newest_autograd_node() -> int:
    """Return the sequence number of the autograd node that this thread made last."""
    return _C._autograd._get_sequence_nr() - 1


def running_autograd_node() -> tuple[int, str] | None:
    """Return the sequence number and name of the node that the backward pass is in, if any."""
    node = _C._current_autograd_node()
    # A custom function's node has no such method on some versions. Its lines are on the stack.
    return (node._sequence_nr(), node.name()) if hasattr(node, "_sequence_nr") else None


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def new_virtual(layout: Layout, nbytes: int, device: torch.device) -> Tensor:
    if CAN_SWAP:
        return _without_memory(layout, nbytes, device, _RAW_READ)
    tensor = torch.empty(0, dtype=layout.dtype, device=device)
    _refuse_reads(storage_of(tensor))
    return reinterpret(tensor, layout.shape, layout.strides, 0)


def new_blank(layout: Layout, device: torch.device) -> Tensor:
    """Return a tensor that never gets memory, so that it keeps its size on every version."""
    span = 1 + sum((n - 1) * stride for n, stride in zip(layout.shape, layout.strides))
    return _without_memory(layout, span * layout.dtype.itemsize, device, _BLANK_READ)


def _without_memory(layout: Layout, nbytes: int, device: torch.device, refusal: str) -> Tensor:
    tensor = torch.empty(0, dtype=layout.dtype, device=device)
    storage = _C._construct_storage_from_data_pointer(0, tensor.device, nbytes)
    tensor.set_(storage, 0, layout.shape, layout.strides)
    if CAN_SWAP:
        _C._set_storage_data_ptr_access_error_msg(storage._cdata, refusal)
    else:  # in PyTorch's own words, and only for a pointer that may be written through
        _C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def tensor_on(storage: UntypedStorage, dtype: torch.dtype, offset: Any, *geometry: Any) -> Tensor:
    """Return a view of a storage that may be virtual, given its offset, shape and strides."""
    tensor = torch.empty(0, dtype=dtype, device=storage.device)
    try:
        if storage.nbytes() or 0 in geometry[0]:  # On older versions a virtual one has no size.
            return tensor.set_(storage, offset, *geometry)
    except RuntimeError as error:
        if not is_refused_read(error):
            raise
    with reads_allowed(storage):
        tensor.set_(storage, 0, (0,), (1,))
    return reinterpret(tensor, geometry[0], geometry[1], offset)


def reinterpret(tensor: Tensor, shape: Any, strides: Any, offset: Any) -> Tensor:
    """Do what `as_strided` does, without the check that the storage is large enough."""
    shift = offset - tensor.storage_offset()
    return _C._dynamo.guards._reinterpret_tensor(tensor, tuple(shape), tuple(strides), shift)


def with_bits_of(model: Tensor, tensor: Tensor) -> Tensor:
    """Mark `tensor` as lazily conjugated or negated if `model` is, and return it."""
    _C._set_conj(tensor, model.is_conj())
    _C._set_neg(tensor, model.is_neg())
    return tensor


def release_memory(storage: UntypedStorage) -> None:
    if CAN_SWAP:
        empty = _C._construct_storage_from_data_pointer(0, storage.device, storage.nbytes())
        storage._swap_data_ptr_(empty)  # type: ignore[attr-defined]
    else:
        _allow_reads(storage)
        _C.StorageBase.resize_(storage, 0)
    _refuse_reads(storage)


def materialize(storage: UntypedStorage, nbytes: int, memory: UntypedStorage | None = None) -> None:
    """Give a virtual storage memory: its own, or if `CAN_SWAP` that of another, which loses it."""
    if CAN_SWAP:
        new = UntypedStorage(nbytes, device=storage.device) if memory is None else memory
        _allow_reads(storage)
        storage._swap_data_ptr_(new)  # type: ignore[attr-defined]
        return
    _allow_reads(storage)
    try:
        _C.StorageBase.resize_(storage, nbytes)  # past the patch that follows the program's
    except BaseException:
        _refuse_reads(storage)
        raise


@contextmanager
def reads_allowed(storage: UntypedStorage) -> Iterator[None]:
    """Lift a virtual storage's refusal, for C++ that asks for its pointer and never uses it."""
    _allow_reads(storage)
    try:
        yield
    finally:
        _refuse_reads(storage)


def _refuse_reads(storage: UntypedStorage) -> None:
    if CAN_SWAP or _refusal_flag():
        _C._set_storage_data_ptr_access_error_msg(storage._cdata, _RAW_READ)


def _allow_reads(storage: UntypedStorage) -> None:
    if CAN_SWAP:
        _C._clear_storage_data_ptr_access_error_msg(storage._cdata)
    elif offset := _refusal_flag():
        ctypes.c_bool.from_address(storage._cdata + offset).value = False


@cache
def _refusal_flag() -> int | None:
    """Older PyTorch can make a storage refuse reads, but has no call to undo that. The refusal is
    one bool in `c10::StorageImpl`, and a trial finds its offset. None if the trial is unclear."""
    probe = torch.empty(1, device="cpu")
    address = storage_of(probe)._cdata
    _C._set_throw_on_mutable_data_ptr(probe)  # this sets the summary of such flags beforehand
    before = ctypes.string_at(address, _STORAGE_HEAD)
    _C._set_storage_data_ptr_access_error_msg(address, "")
    pairs = enumerate(zip(before, ctypes.string_at(address, _STORAGE_HEAD)))
    changes = {offset: pair for offset, pair in pairs if pair[0] != pair[1]}
    return next(iter(changes)) if list(changes.values()) == [(0, 1)] else None


def storage_ref(storage: UntypedStorage, on_death: Callable[["StorageRef"], None]) -> "StorageRef":
    """Return a weak reference, from which the storage can be used like any other."""
    if _cpp_may_own_objects():
        # The collector cannot see that a tensor holds the storage. If only garbage named it, as
        # after `torch.save`, it would clear the weak references before C++ could take it over.
        _hide_from_collector(storage)
        reference: StorageRef = _OwningRef(storage, on_death)
    else:
        reference = StorageRef(storage, on_death)
    reference.key = storage._cdata
    return reference


def own(tensors: list[Tensor]) -> None:
    """Make tensors that were found on Python's heap keep their C++ side alive."""
    if _cpp_may_own_objects():
        for tensor in tensors:
            tensor._fix_weakref()  # type: ignore[attr-defined]


class StorageRef(ref):  # type: ignore[type-arg]
    """Knows the storage's key, also after its death."""

    __slots__ = ("key",)
    key: int


class _OwningRef(StorageRef):
    __slots__ = ()

    def __call__(self) -> UntypedStorage | None:
        if (storage := super().__call__()) is not None:
            storage._fix_weakref()
        return storage


@cache
def _cpp_may_own_objects() -> bool:
    """Return whether C++ takes a Python object over when its last name goes, as before 2.10.

    An object that is then reached around PyTorch has one reference too many, and does not keep its
    memory alive, until `_fix_weakref` hands it back to Python.
    """
    tensor = torch.empty(1, device="cpu")
    weak = ref(storage_of(tensor))
    return sys.getrefcount(weak()) != sys.getrefcount(storage_of(tensor))


def python_references(reference: Callable[[], UntypedStorage | None]) -> int:
    """Return how many Python names hold a storage. `torch.save` has some while it writes."""
    return sys.getrefcount(reference()) - _references_to_unnamed_storage()


def named_elsewhere(tensors: list[Tensor]) -> list[Tensor]:
    """Return the tensors that Python refers to from outside this list, and not just C++."""
    holder = torch.empty(1, device="cpu")
    probes = [torch.empty(1, device="cpu"), torch.empty(1, device="cpu")]
    holder.grad = probes[1]  # C++ keeps a reference to the Python object of a shared tensor
    unnamed, counts = ([sys.getrefcount(t) for t in group] for group in (probes, tensors))
    shared = [tensor._use_count() > 1 for tensor in tensors]  # type: ignore[attr-defined]
    return [t for t, count, held in zip(tensors, counts, shared) if count > unnamed[held]]


@cache
def _references_to_unnamed_storage() -> int:
    tensor = torch.empty(1, device="cpu")
    return sys.getrefcount(storage_of(tensor))


@cache
def prepare_meta_kernels() -> None:
    """Import the compiler for those that would. In 2.7 that import fails below a mode."""
    if not CAN_SWAP:
        with _C._EnableTorchFunction():
            import_module(COMPILER)


@contextmanager
def fake_tensors() -> Iterator[None]:
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.utils._python_dispatch import _disable_current_modes

    prepare_meta_kernels()
    mode = FakeTensorMode()
    mode.cache_enabled = False  # all modes share that cache, and nothing bounds it
    with ExitStack() as stack:
        keys = _C.DispatchKey.Python, _C.DispatchKey.PythonTLSSnapshot
        if _C._dispatch_tls_is_dispatch_key_excluded(keys[0]):
            # Below the mode no mode runs, so the real kernels would.
            stack.enter_context(_disable_current_modes())
            for key in keys:
                stack.enter_context(_C._SetExcludeDispatchKeyGuard(key, False))
        stack.enter_context(mode)
        yield


def cuda_architectures() -> list[str]:
    """Return what `torch.cuda.get_arch_list` does, but without starting the CUDA driver."""
    flags = _C._cuda_getArchFlags() if hasattr(_C, "_cuda_getArchFlags") else None
    return (flags or "").split()
