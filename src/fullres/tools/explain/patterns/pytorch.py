"""PyTorch's allocators and shared memory, and errors that people mistake for theirs."""

from ..failure import BEYOND_COUNTING, Failure, Kind, Weight
from .registry import SIZE, Hit, fixed, message, size_in, to_bytes

_OWN_LIMIT = "The limit is this process's own per_process_memory_fraction."


def _weight(hit: Hit) -> Weight:
    # Batch size finders catch the error and print its text, without the name of its class.
    before = hit.before(40) + hit.match[0]
    return Weight.FATAL if "Error" in before or "Exception" in before else Weight.LOGGED


@message(r"(CUDA) out of memory\. Allocation was preemptively rejected")
@message(*(rf"({name}) out of memory\.? Tried to allocate" for name in ("CUDA", "HIP", "XPU")))
def _caching_allocator(hit: Hit) -> Failure:
    if "Planfailedwith" in hit.before(60):  # cuDNN goes on to its next plan
        return Failure(Kind.WARNING_ONLY, Weight.HARMLESS, "pytorch")
    text = hit.onward()
    capacity = size_in(text, rf"total capaci?ty of {SIZE}", rf"{SIZE} total capacity")
    free = size_in(text, rf"of which {SIZE} is free", rf"{SIZE} free;")
    held = size_in(text, rf"{SIZE} is allocated by PyTorch", rf"{SIZE} already allocated")
    idle = size_in(text, rf"{SIZE} is reserved by PyTorch", rf"{SIZE} cached\)")
    reserved = size_in(text, rf"{SIZE} reserved in total")
    if held is not None and reserved is not None:
        idle = max(0, reserved - held)
    elif held is not None and idle is not None:
        reserved = held + idle
    process = size_in(text, rf"this process has {SIZE}")
    return Failure(
        Kind.DEVICE_FULL,
        _weight(hit),
        "pytorch",
        backend=hit.match[1],
        requested=size_in(text, rf"Tried to allocate {SIZE}", rf"Requested size: {SIZE}"),
        capacity=capacity,
        cap=size_in(text, rf"{SIZE} allowed;"),
        held=held,
        idle=idle,
        free=free,
        outside=_remainder(capacity, free, reserved),
        own_outside=_remainder(process, reserved),
        detail=BEYOND_COUNTING if "morethan1EB" in text[:60] else None,
        remark=_OWN_LIMIT if "preemptively" in hit.match[0] else None,
    )


def _remainder(whole: int | None, *parts: int | None) -> int | None:
    known = [part for part in parts if part is not None]
    if whole is None or len(known) < len(parts):
        return None
    # On Windows the driver lends host memory, so the parts can exceed the card.
    return max(0, whole - sum(known))


@message(r"Allocation on device (?: (?<=Error:Allocationondevice) | \d+ would exceed)")
def _cuda_malloc_async(hit: Hit) -> Failure:
    text = hit.onward()
    capacity = size_in(text, rf"Device limit : {SIZE}")
    held = size_in(text, rf"Currently allocated : {SIZE}")
    free = size_in(text, rf"Free \(according to CUDA\) : {SIZE}")
    cap = size_in(text, rf"memory fraction\) : {SIZE}")
    return Failure(
        Kind.DEVICE_FULL,
        _weight(hit),
        "pytorch",
        backend="CUDA",
        requested=size_in(text, rf"Requested : {SIZE}"),
        capacity=capacity,
        cap=cap if cap and capacity and cap < capacity else None,  # "no cap" prints as 2**64
        held=held,
        free=free,
        outside=_remainder(capacity, free, held),
    )


@message(r"MPS backend out of memory")
def _mps(hit: Hit) -> Failure:
    text = hit.onward()
    held = size_in(text, rf"MPS allocated: {SIZE}")
    other = size_in(text, rf"other allocations: {SIZE}") or 0  # this process's too
    return Failure(
        Kind.DEVICE_FULL,
        _weight(hit),
        "pytorch",
        backend="MPS",
        requested=size_in(text, rf"Tried to allocate {SIZE}"),
        capacity=size_in(text, rf"max allowed: {SIZE}"),
        held=None if held is None else held + other,
        outside=None if held is None else 0,
    )


@message(rf"Invalid buffer size: {SIZE}")
def _mps_buffer(hit: Hit) -> Failure:
    return Failure(
        Kind.DEVICE_FULL,
        framework="pytorch",
        backend="MPS",
        requested=to_bytes(hit.match[1]),
        remark="One tensor is larger than the largest buffer that this Mac's GPU allows.",
    )


@message(rf"Could not allocate tensor with {SIZE}")
def _directml(hit: Hit) -> Failure:
    requested = to_bytes(hit.match[1])
    return Failure(Kind.DEVICE_FULL, framework="pytorch", backend="DirectML", requested=requested)


# Other libraries print "CUDA error: out of memory" too.
@message(r"(?:Runtime|Accelerator)Error: (CUDA|HIP) (?:driver)? error: out of memory")
@message(r"(CUDA) error: out of memory CUDA kernel errors", r"(cuda) runtime error \(2\)")
@message(r"(CUDA) ran out of memory outside PyTorch")
def _runtime(hit: Hit) -> Failure:
    if "inpinmemorythread" in hit.before(3000):  # CUDA has one message for both kinds of memory
        return Failure(Kind.PINNING_FAILED, _weight(hit), "pytorch")
    return Failure(Kind.DEVICE_FULL, _weight(hit), "pytorch", backend=hit.match[1].upper())


@message(r"DefaultCPUAllocator: (?:can'?t allocate | not enough) memory")
@message(
    r"\$ Torch: (?:not enough | unable to mmap) memory", r"posix_memalign\(&data.{0,60}? 12 vs"
)
def _cpu_allocator(hit: Hit) -> Failure:
    in_loader = "inDataLoaderworkerprocess" in hit.before()
    return Failure(
        Kind.LOADER_FULL if in_loader else Kind.HOST_FULL,
        _weight(hit),
        "pytorch",
        requested=size_in(hit.onward(), rf"tried to allocate {SIZE}"),
    )


@message(rf"unable to mmap {SIZE} from file <[^>]{{0,200}}>: Cannot allocate memory")
def _mapping_failed(hit: Hit) -> Failure:
    # A full /dev/shm does not fail here: its pages are only missed when they are written.
    requested = to_bytes(hit.match[1])
    kind = Kind.TOO_MANY_MAPPINGS if requested < 256 << 20 else Kind.MAPPING_TOO_LARGE
    return Failure(kind, framework="pytorch", requested=requested)


fixed(
    Failure(Kind.WARNING_ONLY, Weight.HARMLESS, "pytorch"),
    r"memory (?:allocation|mapping) failed with OOM on device",
)
fixed(Failure(Kind.BUDGET_TOO_SMALL, framework="pytorch"), r"BudgetError:")
fixed(
    Failure(Kind.DEVICE_FULL, framework="pytorch", backend="XPU"),
    r"(?:UR_RESULT|PI)_ERROR_OUT_OF_DEVICE_MEMORY",
)
# Wrappers cut the allocator's message short, and leave only the class or the first sentence.
fixed(
    Failure(Kind.DEVICE_FULL, Weight.SYMPTOM, "pytorch", backend="CUDA"),
    r"Error: CUDA out of memory (?!\.?Tried)",
)
fixed(
    Failure(
        Kind.DEVICE_FULL,
        framework="pytorch",
        backend="CUDA",
        remark="The assertion is a side effect. PyTorch was collecting the figures for its "
        "out-of-memory message, and the driver withheld them, as it does on a MIG slice.",
    ),
    r"NVML_SUCCESS == r INTERNAL ASSERT FAILED .{0,200}? CUDACachingAllocator",
)
fixed(
    Failure(Kind.LIBRARY_FAILED, framework="pytorch", detail="a check in PyTorch's allocator"),
    r"NVML_SUCCESS == DriverAPI .{0,300}? CUDACachingAllocator",
    r"free_upper_bound \+ pytorch_used_bytes",
)
fixed(
    Failure(Kind.DEVICE_FULL, Weight.LOGGED, "pytorch", backend="MPS"),
    r"kIOGPUCommandBufferCallbackErrorOutOfMemory",
)
fixed(
    Failure(Kind.LIBRARY_FAILED, framework="pytorch", detail="cuDNN found no algorithm"),
    r"Unable to find a valid cuDNN algorithm",
    r"was unable to find an engine to execute",
)
fixed(
    Failure(Kind.BUS_ERROR, Weight.LOGGED, "pytorch"),
    r"Unexpected bus error encountered in worker",
    r"is killed by signal: Bus error",
)
fixed(
    Failure(Kind.SHM_FULL, framework="pytorch"),
    r"unable to allocate shared memory \(shm\) for file",
    r"unable to write to file </torch_",
    r"unable to resize file </torch_",
)
fixed(
    Failure(Kind.COMMIT_LIMIT, framework="pytorch"),
    r"Couldn'?t open shared file mapping: <[^>]{0,200}>, error code: <1455>",
)
fixed(
    Failure(Kind.RAGGED_BATCH, framework="pytorch"),
    r"stack expects each tensor to be equal size",
    r"Trying to resize storage that is not resizable",  # the same mistake, inside a worker
)
fixed(
    Failure(Kind.BATCH_OF_ONE, framework="pytorch"),
    r"Expected more than 1 value per channel when training",
)
fixed(
    Failure(Kind.DEVICE_ASSERT, framework="pytorch"),
    r"device-side assert triggered",
    # This comes first, and the error that follows may be cuBLAS's ALLOC_FAILED.
    r"thread: \[[\d,]+\] Assertion",
)
