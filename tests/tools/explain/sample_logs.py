"""Logs written from the frameworks' message templates, with invented figures."""

import io

from fullres.tools.explain import explain

MIB, GIB = 1 << 20, 1 << 30


def read(text):
    return explain(io.BytesIO(text.encode() if isinstance(text, str) else text))


def words(explanation):
    return " ".join(str(explanation).split())


def facts(found):
    return found.framework, found.memory, found.cause, found.requested_bytes, found.capacity_bytes


def raised(error, script="/home/ana/fit.py"):
    return (
        "Traceback (most recent call last):\n"
        f'  File "{script}", line 40, in <module>\n    main()\n'
        f'  File "{script}", line 31, in main\n    out = model(x)\n'
        '  File "/env/lib/python3.11/site-packages/torch/nn/modules/conv.py", line 5, in forward\n'
        f"    return F.conv2d(x)\n{error}\n"
    ).replace("/torch/", "/torch/" if "torch" in error.lower() else "/other/")


def cuda(free="100.00 MiB", held="11.00 GiB", idle="256.00 MiB", middle="", name="CUDA"):
    return (
        f"torch.OutOfMemoryError: {name} out of memory. Tried to allocate 1.50 GiB. GPU 0 has a "
        f"total capacity of 12.00 GiB of which {free} is free. {middle}Of the allocated memory "
        f"{held} is allocated by PyTorch, and {idle} is reserved by PyTorch but unallocated. If "
        "reserved but unallocated memory is large try setting expandable_segments:True to avoid "
        "fragmentation."
    )


def bracketed(figures):
    return (
        "RuntimeError: CUDA out of memory. Tried to allocate 1.50 GiB (GPU 1; 12.00 GiB total "
        f"capacity; {figures})"
    )


def pool(limit, in_use):
    return (
        "2023-05-02 14:11:09.512345: W tensorflow/tsl/framework/bfc_allocator.cc:485] Allocator "
        "(GPU_0_bfc) ran out of memory trying to allocate 48.00MiB (rounded to 50331648)requested "
        "by op Conv2D\n"
        "2023-05-02 14:11:09.512399: I tensorflow/tsl/framework/bfc_allocator.cc:1114] Stats: \n"
        f"Limit:      {limit}\nInUse:      {in_use}\nMaxInUse:   {limit}\nNumAllocs:  77\n"
    )


def op(shape="2,96,256,256", rest=" and type float on /job:localhost by allocator GPU_0_bfc"):
    return f"OOM when allocating tensor with shape[{shape}]{rest}\n"


OP_ERROR = "tensorflow.python.framework.errors_impl.ResourceExhaustedError: "
OP_WARNING = "W tensorflow/core/framework/op_kernel.cc:1830] OP_REQUIRES failed at a.cc:7 : "
TF_HARMLESS = (
    "W tensorflow/bfc_allocator.cc:296] Allocator (GPU_0_bfc) ran out of memory trying to allocate "
    "2.25GiB with freed_by_count=0. The caller indicates that this is not a failure, but this may "
    "mean that there could be performance gains if more memory were available.\n"
)


def on_gpu(cause, framework="pytorch", requested=3 * GIB // 2, capacity=12 * GIB):
    return framework, "device", cause, requested, capacity


def no_figures(framework, memory, cause):
    return framework, memory, cause, None, None


FULL = on_gpu("step_too_large")
GPU = no_figures("pytorch", "device", "unknown")
KILLED = no_figures("os", "host", "host_memory")
SHM = no_figures("pytorch", "shared", "shared_memory")
HOST = no_figures("pytorch", "host", "host_memory")
LIMIT = no_figures("pytorch", None, "step_too_large")
UNKNOWN = no_figures(None, None, "unknown")
CONSTANT = "InternalError: in order to run _EagerConst: Dst tensor is not initialized."

SAMPLES = {
    "cuda": (raised(cuda()), FULL),
    "cuda misspelt": (raised(cuda().replace("capacity", "capacty")), FULL),
    "hip": (raised(cuda(name="HIP")), FULL),
    "xpu": (raised(cuda(name="XPU").replace(" of which 100.00 MiB is free", "")), FULL),
    "fragmented": (raised(cuda(held="7.00 GiB", idle="4.25 GiB")), on_gpu("fragmentation")),
    "taken": (
        raised(cuda(held="1.00 GiB", middle="Process 77 has 10.20 GiB memory in use. ")),
        on_gpu("other_process"),
    ),
    "partly taken": (raised(cuda(held="8.00 GiB")), on_gpu("unknown")),
    "container": (raised(cuda(middle="Process 9 has 11.80 GiB memory in use. ")), FULL),
    "private pools": (
        raised(cuda().replace("PyTorch, and", "PyTorch, with 5.00 GiB allocated in pools, and")),
        FULL,
    ),
    "capped": (raised(cuda("8.00 GiB", "3.00 GiB", middle="4.00 GiB allowed; ")), FULL),
    "windows": (raised(cuda("0 bytes", "19.00 GiB"), script="D:\\new\\fit.py"), FULL),
    "reserved": (
        raised(
            bracketed(
                "6.00 GiB already allocated; 9.00 MiB free; 11.00 GiB reserved in total by PyTorch"
            )
        ),
        on_gpu("fragmentation"),
    ),
    "cached": (
        raised(bracketed("10.00 GiB already allocated; 9.00 MiB free; 1.00 GiB cached")),
        FULL,
    ),
    "cut short": (raised(cuda().partition("0 has")[0]), on_gpu("unknown", capacity=None)),
    "async": (
        raised(
            "torch.OutOfMemoryError: Allocation on device 0 would exceed allowed memory. (out of "
            "memory)\nCurrently allocated     : 11.00 GiB\nRequested               : 1.50 GiB\n"
            "Device limit            : 12.00 GiB\nFree (according to CUDA): 0 bytes\n"
            "PyTorch limit (set by user-supplied memory fraction)\n   : 17179869184.00 GiB"
        ),
        FULL,
    ),
    "mps": (
        raised(
            "RuntimeError: MPS backend out of memory (MPS allocated: 5.00 GB, other allocations: "
            "6.50 GB, max allowed: 12.00 GB). Tried to allocate 1.50 GB on shared pool."
        ),
        FULL,
    ),
    "runtime": (raised("RuntimeError: CUDA error: out of memory"), GPU),
    "old runtime": (raised("RuntimeError: cuda runtime error (2) : out of memory at a.cu"), GPU),
    "cublas": (raised("RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling"), GPU),
    "cudnn status": (raised("RuntimeError: cuDNN error: CUDNN_STATUS_NOT_INITIALIZED"), GPU),
    "cudnn search": (raised("RuntimeError: GET was unable to find an engine to execute this"), GPU),
    "illegal": (
        raised("RuntimeError: CUDA error: an illegal memory access was encountered"),
        no_figures("pytorch", None, "unknown"),
    ),
    "assert before cublas": (
        "Indexing.cu:9: select: block: [4,0,0], thread: [3,0,0] Assertion `index < size` failed.\n"
        + raised("RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling"),
        no_figures("pytorch", None, "not_memory"),
    ),
    "batch norm": (
        raised("ValueError: Expected more than 1 value per channel when training, got input"),
        no_figures("pytorch", None, "not_memory"),
    ),
    "ragged": (
        raised("RuntimeError: stack expects each tensor to be equal size, but got [3, 4, 5]"),
        no_figures("pytorch", None, "ragged_batch"),
    ),
    "cpu": (
        raised(
            "RuntimeError: [enforce fail at alloc_cpu.cpp:114] data. DefaultCPUAllocator: not "
            "enough memory: you tried to allocate 7340032001 bytes."
        ),
        ("pytorch", "host", "host_memory", 7340032001, None),
    ),
    "commit limit": (
        raised('OSError: [WinError 1455] Die Datei ist zu klein. Error loading "C:\\torch\\a.dll"'),
        no_figures("pytorch", "host", "host_memory"),
    ),
    "worker killed": (
        raised("RuntimeError: DataLoader worker (pid 5) is killed by signal: Killed. "),
        no_figures("pytorch", "host", "host_memory"),
    ),
    "bus error": ("ERROR: Unexpected bus error encountered in worker. This might be\n\0", SHM),
    "shm file": (
        raised("RuntimeError: unable to allocate shared memory(shm) for file </a>: Success (0)"),
        SHM,
    ),
    "tf": (
        pool(12 * GIB, 12 * GIB - MIB) + raised(OP_ERROR + op()),
        on_gpu("step_too_large", "tensorflow", 48 * MIB),
    ),
    "tf fragmented": (
        pool(12 * GIB, 8 * GIB) + raised(OP_ERROR + op()),
        on_gpu("fragmentation", "tensorflow", 48 * MIB),
    ),
    "tf taken": (
        "totalMemory: 12.00GiB freeMemory: 1.00GiB\n" + pool(GIB, GIB) + OP_ERROR + op(),
        on_gpu("other_process", "tensorflow", 48 * MIB),
    ),
    "tf allocator only": (
        pool(12 * GIB, 12 * GIB),
        on_gpu("step_too_large", "tensorflow", 48 * MIB),
    ),
    "tf no shape": (
        pool(12 * GIB, 12 * GIB) + OP_ERROR + "failed to allocate memory [Op:AddV2]\n",
        on_gpu("step_too_large", "tensorflow", 48 * MIB),
    ),
    "tf warning then error": (
        TF_HARMLESS + OP_WARNING + "RESOURCE_EXHAUSTED: " + op("9,9") + OP_ERROR + op(),
        on_gpu("unknown", "tensorflow", 48 * MIB, None),
    ),
    "tf untyped": (
        OP_ERROR + op("4096", "\n [[Node: add = Add[T=DT_HALF, _device=x](a, b)]]"),
        on_gpu("unknown", "tensorflow", 8192, None),
    ),
    "tf host": (
        OP_ERROR + op("10,10", " and type int64 on /job:localhost/device:CPU:0 by allocator cpu"),
        ("tensorflow", "host", "host_memory", 800, None),
    ),
    "tf harmless": (TF_HARMLESS, no_figures("tensorflow", None, "not_memory")),
    "tf ragged": (
        "InvalidArgumentError: ConcatOp : Dimensions of inputs should match: shape[0] = "
        "[1,600,800,3] vs. shape[1] = [1,600,900,3]\n",
        no_figures("tensorflow", None, "ragged_batch"),
    ),
    "jax": (
        pool(12 * GIB, 12 * GIB - MIB)
        + raised(
            "jax.errors.JaxRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to "
            "allocate 1.50GiB."
        ),
        on_gpu("step_too_large", "jax"),
    ),
    "tpu": (
        "XlaRuntimeError: RESOURCE_EXHAUSTED: XLA:TPU compile permanent error. Ran out of memory "
        "in memory space hbm. Used 20.00G of 12.00G hbm. Exceeded hbm capacity by 8.00G.\n",
        on_gpu("step_too_large", "jax", 20 * GIB),
    ),
    "numpy": (
        raised(
            "MemoryError: Unable to allocate 763. MiB for an array with shape (100000000,) and "
            "data type float64"
        ),
        ("numpy", "host", "host_memory", 800_000_000, None),
    ),
    "kernel": (
        "[  71.5] Out of memory: Killed process 88 (python3) total-vm:900kB, anon-rss:800kB\n",
        KILLED,
    ),
    "slurm": ("slurmstepd: error: Detected 1 oom_kill event in StepId=5.batch.\n", KILLED),
    "old slurm": ("slurmstepd: error: Detected 2 oom-kill event(s) in step 5.0 cgroup.\n", KILLED),
    "killed": ("epoch 1: 12/500 [00:09<06:10, 1.3it/s]Killed\n", KILLED),
    "torchrun": ("failed (exitcode: -9) local_rank: 0\nChildFailedError: \n", KILLED),
    "over the cap": (
        raised(
            "torch.OutOfMemoryError: CUDA out of memory. Allocation was preemptively rejected "
            "because it would exceed per_process_memory_fraction limit. Requested size: 1.50 GiB"
        ),
        on_gpu("unknown", capacity=None),
    ),
    "mig": (
        raised(
            'RuntimeError: NVML_SUCCESS == r INTERNAL ASSERT FAILED at "../c10/cuda/'
            'CUDACachingAllocator.cpp":830, please report a bug to PyTorch.'
        ),
        GPU,
    ),
    "mps buffer": (
        raised("RuntimeError: Invalid buffer size: 1.50 GiB"),
        on_gpu("unknown", capacity=None),
    ),
    "mps commands": ("Insufficient Memory (0008:kIOGPUCommandBufferCallbackErrorOutOfMemory)", GPU),
    "mps limit": ("failed assertion `[MPSNDArray] Error: total bytes of NDArray > 2**32'", LIMIT),
    "directml": (
        raised(
            "RuntimeError: Could not allocate tensor with 7340032 bytes. There is not enough GPU "
            "video memory available!"
        ),
        on_gpu("unknown", requested=7 * MIB, capacity=None),
    ),
    "cufft": (raised("RuntimeError: cuFFT error: CUFFT_ALLOC_FAILED"), GPU),
    "cufft internal": (raised("RuntimeError: cuFFT error: CUFFT_INTERNAL_ERROR"), GPU),
    "windows resources": (
        raised("OSError: [WinError 1450] Nicht genügend Systemressourcen"),
        KILLED,
    ),
    "pinning": (
        raised("RuntimeError: Caught RuntimeError in pin memory thread for device 0.")
        + "Original Traceback (most recent call last):\nRuntimeError: CUDA error: out of memory",
        HOST,
    ),
    "pinning thread": (raised("RuntimeError: Pin memory thread exited unexpectedly"), HOST),
    "nnunet": (
        raised("RuntimeError: One or more background workers are no longer alive.", "/nnunet/a.py"),
        HOST,
    ),
    "process pool": (
        raised("BrokenProcessPool: A process in the process pool was terminated abruptly while"),
        no_figures("python", "host", "host_memory"),
    ),
    "index math": (raised("RuntimeError: input tensor must fit into 32-bit index math"), LIMIT),
    "int max": (
        raised(
            "RuntimeError: upsample_nearest_nhwc only supports grad_input tensors with less than "
            "INT_MAX elements, but got [2, 32, 8192, 8192]"
        ),
        LIMIT,
    ),
    "pooling range": (raised("RuntimeError: integer out of range"), LIMIT),
    "exabyte": (
        raised("OutOfMemoryError: CUDA out of memory. Tried to allocate more than 1EB memory."),
        GPU,
    ),
    "petabytes": (
        raised(cuda().replace("1.50 GiB", "131072.00 GiB")),
        on_gpu("step_too_large", requested=1 << 47),
    ),
    "no kernel": (
        raised("RuntimeError: CUDA error: no kernel image is available for execution on the"),
        no_figures("pytorch", None, "not_memory"),
    ),
    "cpu build": (
        raised("AssertionError: Torch not compiled with CUDA enabled"),
        no_figures("pytorch", None, "not_memory"),
    ),
    "triton": (
        raised("OutOfResources: out of resource: shared memory, Required: 98304, Hardware limit"),
        no_figures(None, None, "not_memory"),
    ),
    "registers": (
        raised("RuntimeError: CUDA error: too many resources requested for launch"),
        no_figures("pytorch", None, "not_memory"),
    ),
    "mappings": (
        raised("RuntimeError: unable to mmap 96 bytes from file </t>: Cannot allocate memory (12)"),
        ("pytorch", "host", "host_memory", 96, None),
    ),
    "mapped checkpoint": (
        raised(f"RuntimeError: unable to mmap {GIB} bytes from file <m>: Cannot allocate memory"),
        ("pytorch", "host", "host_memory", GIB, None),
    ),
    "data set": (
        pool(12 * GIB, MIB).replace("48.00MiB", "20.00GiB") + raised(CONSTANT),
        on_gpu("unknown", "tensorflow", 20 * GIB),
    ),
    "batch on a full gpu": (
        pool(12 * GIB, 12 * GIB) + raised(CONSTANT),
        on_gpu("step_too_large", "tensorflow", 48 * MIB),
    ),
    "bug": (raised("NameError: name 'mask' is not defined"), no_figures(None, None, "not_memory")),
    "other error": (raised("RuntimeError: could not create a primitive"), UNKNOWN),
    "other error after a bug": (
        "ModuleNotFoundError: No module named 'apex'\n" + raised("RuntimeError: stream failed"),
        UNKNOWN,
    ),
    "healthy": ("zoom 2, memory: 3021\nKilled 3 old jobs\n", UNKNOWN),
}
