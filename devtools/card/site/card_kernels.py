"""The simulated card's kernels: the CPU's, on the card's memory, charged at the card's speeds."""

import atexit
import ctypes
import os
import sys
import time
import warnings
from functools import partial

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

aten, C = torch.ops.aten, torch._C
DRY = os.environ["CARD_DRY"] == "1"
FLOPS, HALF_FLOPS, BANDWIDTH = (
    float(os.environ[f"CARD_{name}"]) for name in ("FLOPS", "HALF_FLOPS", "BANDWIDTH")
)
SHORTEST_KERNEL, LIBRARY_CALL = 3e-6, 20e-6  # on the card; on the host, for cuDNN and cuBLAS
COUNTERS = (
    "kernels", "kernel_s", "up_bytes", "down_bytes", "waited_s", "syncs", "mallocs", "frees",
    "unseen", "races",
)  # fmt: skip
# These launch no kernel, so PyTorch's own CUDA code serves.
NATIVE = {
    "empty", "empty_strided", "resize_", "set_", "as_strided", "view", "_reshape_alias", "unfold",
    "view_as_real", "view_as_complex", "record_stream", "is_set_to", "_local_scalar_dense",
    "_efficientzerotensor", "_fused_sdp_choice", "_use_cudnn_ctc_loss",
}  # fmt: skip
COMPOSITE = ["aten::copy_", "aten::convolution", "aten::_convolution"]  # they launch directly
ATTENTION = "_scaled_dot_product_efficient_attention"  # the one that every card and system has
PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}  # the place of the left factor

runtime = ctypes.CDLL(os.environ["LD_PRELOAD"])
runtime.card_now.restype = ctypes.c_double
runtime.card_counters.restype = ctypes.POINTER(ctypes.c_double)
runtime.card_kernel.argtypes = ctypes.c_void_p, ctypes.c_double, ctypes.c_double
runtime.card_touch.argtypes = (
    ctypes.c_void_p,
    ctypes.c_void_p,
    ctypes.c_size_t,
    ctypes.c_int,
    ctypes.c_char_p,
)
pause, resume = ctypes.PyDLL(runtime._name).card_pause, ctypes.PyDLL(runtime._name).card_resume
storage_of, libraries, shapes = C.TensorBase.untyped_storage, [], {}
CPU, CUDA = torch.device("cpu"), torch.device("cuda", int(os.environ["CARD_INDEX"]))


def counters() -> dict[str, float]:
    return dict(zip(COUNTERS, runtime.card_counters()[: len(COUNTERS)]))


def span(x) -> int:
    """Bytes from the first element to the end of the last."""
    return x.numel() and x.itemsize * (1 + sum((n - 1) * s for n, s in zip(x.shape, x.stride())))


def on_host(x):
    """The same memory as a CPU tensor. Like a real kernel, it fails on a tensor that has none."""
    if isinstance(x, torch.device):
        return CPU
    if not isinstance(x, Tensor) or not x.is_cuda:
        return x
    pointer = C.TensorBase.data_ptr(x)
    assert pointer or not x.numel(), "simulated card: a kernel was given a null pointer"
    memory = C._construct_storage_from_data_pointer(pointer, CPU, span(x))
    return torch.empty(0, dtype=x.dtype, device=CPU).set_(memory, 0, x.shape, x.stride())


def on_meta(x):
    if isinstance(x, Tensor) and (x.is_cuda or x.dim()):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
    return torch.device("meta") if isinstance(x, torch.device) else x


def on_card(x):
    if not isinstance(x, Tensor):
        return x
    result = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=CUDA)
    if not x.is_meta:
        on_host(result).copy_(x)
    return result


def layout_like(result, *inputs):
    """cuDNN answers in channels-last if the input or the weight is."""
    kind = {4: torch.channels_last, 5: torch.channels_last_3d}.get(inputs[0].dim())
    if result is None or kind is None or result.dim() != inputs[0].dim():
        return result
    last = any(aten.is_strides_like_format(x, kind) for x in inputs)
    return result.contiguous(memory_format=kind if last else torch.contiguous_format)


def convolution(x, weight, *rest):
    return layout_like(aten.convolution(x, weight, *rest[:7]), x, weight)


def convolution_backward(grad, x, weight, *rest):
    grads = aten.convolution_backward(grad, x, weight, *rest)
    return tuple(layout_like(g, x, weight) if due else None for g, due in zip(grads, rest[-1]))


def batch_norm(x, *rest):
    y, mean, inverse = aten.native_batch_norm(x, *rest)
    wide = torch.promote_types(x.dtype, torch.float32)
    return y, mean.to(wide), inverse.to(wide), x.new_empty(0, dtype=torch.uint8)


def batch_norm_backward(x, grad, weight, mean, variance, saved, inverse, eps, reserve):
    return aten.native_batch_norm_backward(
        grad, x, weight, mean, variance, saved, inverse, True, eps, [True] * 3
    )


def softmax(op, x, dim, half_to_float):
    return op(x.float() if half_to_float else x, dim, False)


def softmax_backward(op, grad, y, dim, dtype):
    return op(grad, y, dim, grad.dtype).to(dtype)


def scores(q, k, bias, causal, scale):
    found = q.float() @ k.float().mT * (scale or q.shape[-1] ** -0.5)
    found = found if bias is None else found + bias
    return (
        found.masked_fill(torch.ones_like(found, dtype=torch.bool).triu(1), -torch.inf)
        if causal
        else found
    )


def kept(weights, seed, dropout):
    if not dropout or weights.is_meta:
        return 1
    draws = torch.rand(
        weights.shape, generator=torch.Generator().manual_seed(int(seed)), device=CPU
    )
    return (draws >= dropout) / (1 - dropout)


def by_token(x, like):
    """The fused kernel lays its results out by batch, token and head."""
    return x.to(like.dtype).transpose(1, 2).contiguous().transpose(1, 2)


def attention(q, k, v, bias, wants_sums, dropout=0.0, causal=False, *, scale=None):
    found = scores(q, k, bias, causal, scale)
    seed = (
        torch.randint(2**62, (), device=q.device) if dropout else q.new_zeros((), dtype=torch.long)
    )
    sums = torch.nn.functional.pad(found.logsumexp(-1), (0, -q.shape[2] % 32), value=torch.inf)
    out = (found.softmax(-1) * kept(found, seed, dropout)) @ v.float()
    return by_token(out, q), sums if wants_sums else sums[..., :0], seed, torch.zeros_like(seed)


def attention_backward(
    grad, q, k, v, bias, out, sums, seed, offset, dropout, due, causal=False, *, scale=None
):
    assert sums.shape[-1] == q.shape[2] + -q.shape[2] % 32, (
        "simulated card: LSE is not correctly aligned"
    )
    weights = (scores(q, k, bias, causal, scale) - sums[..., : q.shape[2], None]).exp()
    mask, grad, scale = kept(weights, seed, dropout), grad.float(), scale or q.shape[-1] ** -0.5
    inner = weights * (grad @ v.float().mT * mask - (grad * out).sum(-1, keepdim=True))
    grads = inner @ k.float() * scale, inner.mT @ q.float() * scale, (weights * mask).mT @ grad
    return *(by_token(g, q) for g in grads), inner.to(q.dtype) if due[3] else None


# Where CUDA has an op that the CPU lacks, or answers otherwise.
STAND_INS = {
    "convolution": convolution,
    "_convolution": convolution,
    "convolution_backward": convolution_backward,
    ATTENTION: attention,
    f"{ATTENTION}_backward": attention_backward,
    "cudnn_batch_norm": batch_norm,
    "cudnn_batch_norm_backward": batch_norm_backward,
    "_softmax": partial(softmax, aten._softmax),
    "_log_softmax": partial(softmax, aten._log_softmax),
    "_softmax_backward_data": partial(softmax_backward, aten._softmax_backward_data),
    "_log_softmax_backward_data": partial(softmax_backward, aten._log_softmax_backward_data),
}


def flops_of(name, args, results) -> int:
    if name in ("convolution", "_convolution"):
        return 2 * (args[0] if args[6] else results[0]).numel() * args[1][0].numel()
    if name == "convolution_backward":
        return 2 * args[1 if args[7] else 0].numel() * args[2][0].numel() * sum(args[10][:2])
    if name == ATTENTION:
        return 4 * args[0].numel() * args[1].shape[2]
    if name == f"{ATTENTION}_backward":
        return 10 * args[1].numel() * args[2].shape[2]
    return 2 * results[0].numel() * args[PRODUCTS[name]].shape[-1] if name in PRODUCTS else 0


def touched(x) -> int:
    """Bytes, counting a broadcast axis once."""
    count = x.itemsize
    for n, stride in zip(x.shape, x.stride()):
        count *= n if stride else 1
    return count


def charge(name, args, kwargs, returned) -> None:
    results = [x for x in tree_leaves(returned) if isinstance(x, Tensor)]
    inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor) and x.is_cuda]
    inputs = inputs[name in ("copy_", "fill_", "zero_") :]
    nbytes = sum(map(touched, inputs + results))
    if "batch_norm" in name and (name.startswith("cudnn") or "backward" in name):
        nbytes += sum(map(touched, inputs))  # one pass for the sums, and one to use them
    flops = flops_of(name, args, results)
    rate = HALF_FLOPS if flops and inputs[0].itemsize == 2 else FLOPS
    seconds = SHORTEST_KERNEL + max(flops / rate, nbytes / BANDWIDTH)
    host = LIBRARY_CALL if flops or "cudnn" in name else 0
    stream = C._cuda_getCurrentRawStream(CUDA.index)
    runtime.card_kernel(stream, seconds, host)
    for write, tensors in enumerate((inputs, results)):
        for x in tensors:  # of a tensor with gaps, only the first element is sure to be touched
            extent = span(x) if span(x) == touched(x) else x.itemsize * bool(x.numel())
            runtime.card_touch(stream, C.TensorBase.data_ptr(x), extent, write, name.encode())


def drawing(op, args, kwargs):
    """Seeded by the card's generator, which it advances. Chunks do not continue a stream."""
    generator = kwargs.get("generator") or torch.cuda.default_generators[CUDA.index]
    if "generator" in kwargs:  # randperm wants the argument, if only as None
        kwargs = kwargs | {"generator": None}
    state, offset = torch.default_generator.get_state(), generator.get_offset()
    torch.default_generator.manual_seed((generator.initial_seed() * 1_000_003 + offset) % 2**63)
    generator.set_offset(offset + 4)
    try:
        return op(*args, **kwargs)
    finally:
        torch.default_generator.set_state(state)


def signature(x):
    return (x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else x


def kernel(op, name):
    schema = op._schema
    tensors = [i for i, a in enumerate(schema.arguments) if str(a.type) == "Tensor"]

    def compute(*args, **kwargs):
        # A wrapped number reaches Python as a number, which only another overload may take.
        unwrapped = any(not isinstance(args[i], Tensor | None) for i in tensors if i < len(args))
        return STAND_INS.get(name, op.overloadpacket if unwrapped else op)(*args, **kwargs)

    outs = [a.name for a in schema.arguments if a.is_out]
    in_place = not outs and len(schema.returns) == 1 and schema.returns[0].alias_info is not None
    is_random = torch.Tag.nondeterministic_seeded in op.tags

    def values(args, kwargs):
        args, kwargs = tree_map(on_host, (args, kwargs))
        for out in outs:
            kwargs[out] = tree_map(torch.clone, kwargs[out])  # the kernel may resize it
        draws = is_random and not (
            name.startswith(ATTENTION) and (name != ATTENTION or not any(args[5:6]))
        )
        return drawing(compute, args, kwargs) if draws else compute(*args, **kwargs)

    def no_values(args, kwargs):
        if in_place or not schema.returns:
            return None
        key = op, *map(signature, tree_leaves((args, kwargs)))
        if key not in shapes:
            shapes[key] = compute(*tree_map(on_meta, args), **tree_map(on_meta, kwargs))
        return shapes[key]

    def run(*args, **kwargs):
        pause()
        try:
            with C._DisableTorchDispatch(), C.DisableTorchFunction(), C._DisableAutocast():
                if stray := [x for x in args if isinstance(x, Tensor) and x.is_cpu and x.dim()]:
                    raise RuntimeError(
                        f"Expected all tensors on one device in {op}: {stray[0].shape}"
                    )
                found = (no_values if DRY else values)(args, kwargs)
                if outs:
                    for out, value in zip(outs, found if len(outs) > 1 else [found]):
                        if kwargs[out].shape != value.shape:
                            kwargs[out].resize_(value.shape)
                        if not DRY:
                            on_host(kwargs[out]).copy_(value)
                    found = tuple(kwargs[out] for out in outs) if len(outs) > 1 else kwargs[outs[0]]
                else:
                    found = args[0] if in_place else tree_map(on_card, found)
                charge(name, args, kwargs, found)
                if torch.Tag.dynamic_output_shape in op.tags and name != "index":
                    runtime.cudaDeviceSynchronize()
                return found
        finally:
            resume()

    return run


def copying(original):
    """Plain bytes go PyTorch's own way, through the runtime. The rest is a kernel."""
    on_device, keys = kernel(aten.copy_.default, "copy_"), C.DispatchKeySet(C.DispatchKey.CUDA)

    def copy(to, source, non_blocking=False):
        if not isinstance(source, Tensor):
            return to.fill_(source)
        if to.is_cuda and source.is_cuda:
            return on_device(to, source)
        return original.call_boxed(keys, to, source, non_blocking)

    return copy


def install(namespace: str) -> None:
    library = torch.library.Library(namespace, "IMPL")
    libraries.append(library)
    names = [n for n in C._dispatch_get_all_op_names() if n.startswith(f"{namespace}::")]
    for full in names:
        name, _, overload = full.split("::")[1].partition(".")
        launches = C._dispatch_has_kernel_for_dispatch_key(full, "CUDA") and name not in NATIVE
        if launches or full in COMPOSITE:
            op = getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")
            is_copy = full == "aten::copy_"
            run = copying(torch.library.get_kernel(op, "CUDA")) if is_copy else kernel(op, name)
            with warnings.catch_warnings(action="ignore"):
                library.impl(op, run, "CUDA", allow_override=True)
    if namespace == "aten":
        time.perf_counter = runtime.card_now
        for backend in ("flash", "cudnn"):
            getattr(torch.backends.cuda, f"enable_{backend}_sdp")(False)
        atexit.register(confess)


def confess() -> None:
    if not DRY and (unseen := counters()["unseen"]):
        print(f"simulated card: {unseen:.0f} kernels had no stand-in", file=sys.stderr)
    if races := counters()["races"]:
        print(f"simulated card: {races:.0f} races", file=sys.stderr)
