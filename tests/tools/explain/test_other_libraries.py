"""Libraries without a template. The logs follow their messages' form, with invented figures."""

import pytest
from tools.explain.sample_logs import GIB, MIB, cuda, raised, read, words
from tools.explain.test_read import FORMS


def from_package(package, error, source="run(x)"):
    return (
        "GPU available: True, using cuda:0 with 12288 MiB\nTraceback (most recent call last):\n"
        '  File "/home/ana/fit.py", line 9, in <module>\n    features = torch.cat(parts)\n'
        '  File "/envs/torch/lib/python3.11/site-packages/torch/autograd/grad_mode.py", line 27\n'
        f'  File "/envs/torch/lib/python3.11/site-packages/{package}/core.py", line 5, in call\n'
        f"    {source}\n{error}\n"
    )


ARENA = (
    "RuntimeException: [ONNXRuntimeError] : 6 : Status Message: bfc_arena.cc:376 "
    "BFCArena::AllocateRawInternal Failed to allocate memory for requested buffer of size 7340032"
)
# package: (what it raises, the memory that ran out, the size of the request)
RAISED = {
    "paddle": (
        "MemoryError: \n\n------\nC++ Traceback (most recent call last):\n------\n"
        "ResourceExhaustedError: \n\nOut of memory error on GPU 1. Cannot allocate 96.000000MB "
        "memory on GPU 1, 7.750000GB memory has been allocated and available memory is only 9MB.",
        "device",
        96 * MIB,
    ),
    "cudf": (
        "MemoryError: std::bad_alloc: out_of_memory: CUDA error (failed to allocate 7340032 bytes) "
        "at: /include/rmm/mr/device/cuda_memory_resource.hpp:62",
        "device",
        7 * MIB,
    ),
    "cuml": (
        "MemoryError: std::bad_alloc: RMM failure at:/pool.hpp:1790: Maximum pool size exceeded",
        "device",
        None,
    ),
    "pycuda": ("pycuda._driver.MemoryError: cuMemAlloc failed: out of memory", "device", None),
    "gputools": (
        "pyopencl._cl.MemoryError: clEnqueueNDRangeKernel failed: MEM_OBJECT_ALLOCATION_FAILURE",
        "device",
        None,
    ),
    "numba": (
        "CudaAPIError: [2] Call to cuMemAlloc results in CUDA_ERROR_OUT_OF_MEMORY",
        "device",
        None,
    ),
    "cupy": (
        "cupy.cuda.memory.OutOfMemoryError: Out of memory allocating 7,340,032 bytes (allocated "
        "so far: 1,000,000 bytes).",
        "device",
        7 * MIB,
    ),
    "faiss": (
        "RuntimeError: Error in allocMemory(const AllocRequest&) at /gpu/Resources.cpp:452: Error: "
        "alloc fail type FlatData dev 0 space Device stream 0x55fdc1 size 7340032 bytes "
        "(cudaMalloc error out of memory [2])",
        "device",
        7 * MIB,
    ),
    "xgboost": (
        "xgboost.core.XGBoostError: Memory allocation error on worker 0: std::bad_alloc: "
        "cudaErrorMemoryAllocation: out of memory\n- Free memory: 1048576\n"
        "- Requested memory: 7340032\n",
        "device",
        7 * MIB,
    ),
    "warp": (
        "RuntimeError: Failed to allocate 7340032 bytes on device 'cuda:0'",
        "device",
        7 * MIB,
    ),
    "warp.host": (
        "RuntimeError: Failed to allocate 7340032 bytes on device 'cpu'",
        "host",
        7 * MIB,
    ),
    "ctranslate2": ("RuntimeError: CUDA failed with error out of memory", "device", None),
    "wgpu": ("GPUError: VK_ERROR_OUT_OF_DEVICE_MEMORY", "device", None),
    "mlx": (
        "RuntimeError: [metal::malloc] Unable to allocate 7340032 bytes.",
        "device",
        7 * MIB,
    ),
    "tomo": (
        "RuntimeError: not enough GPU memory: 1.5 GB free, 6 GB required",
        "device",
        6 * GIB,
    ),
    "mindspore": (
        "RuntimeError: Failed to allocate device memory: free memory size[1048576] is smaller "
        "than required size[7340032]",
        "device",
        7 * MIB,
    ),
    "thrust": (
        "terminate called after throwing an instance of 'thrust::bad_alloc'\n"
        "  what():  std::bad_alloc: cudaErrorMemoryAllocation: out of memory",
        "device",
        None,
    ),
    "onnxruntime": ("onnxruntime.Fail: CUDA failure 2: out of memory ; GPU=0", "device", None),
    "pyarrow": ("pyarrow.lib.ArrowMemoryError: malloc of size 7340032 failed", "host", 7 * MIB),
    "cv2": (
        "cv2.error: OpenCV(4.9.0) alloc.cpp:73: error: (-4:Insufficient memory) Failed to "
        "allocate 7340032 bytes in function 'OutOfMemoryError'",
        "host",
        7 * MIB,
    ),
    "bioformats": ("JavaException: java.lang.OutOfMemoryError: Java heap space", "host", None),
    "scipy": ("MemoryError: std::bad_alloc", "host", None),
    "tifffile": ("MemoryError", "host", None),
    "joblib": ("OSError: [Errno 12] Cannot allocate memory", "host", None),
}
# The message names no memory or both, or the run may have gone on after it.
UNSETTLED = {
    "onnx runtime": (from_package("onnxruntime", ARENA + "\n12 images left"), None, 7 * MIB),
    "onnx on a gpu": ("Using CUDAExecutionProvider\n" + raised(ARENA), "device", 7 * MIB),
    "onnx on a cpu": ("Using CPUExecutionProvider\n" + raised(ARENA), "host", 7 * MIB),
    "itk": (
        from_package("SimpleITK", "RuntimeError: Failed to allocate memory for image."),
        None,
        None,
    ),
    "bare, in a gpu library": (
        from_package("pycuda", "MemoryError", source="self.gpudata = allocate(n)"),
        "host",
        None,
    ),
    "ggml": (
        "ggml_backend: allocating 7.00 MiB on device 0: cudaMalloc failed: out of memory\n",
        "device",
        7 * MIB,
    ),
    "llama.cpp": ("CUDA error: out of memory\n  current device: 0\n", "device", None),
    "tensorrt": (
        "[E] Error Code 1: Cuda Runtime (out of memory)\n"
        "[W] Requested amount of GPU memory (7340032 bytes) could not be allocated.\n",
        "device",
        7 * MIB,
    ),
    "pinned": (
        "E cuda_driver.cc:802] failed to alloc 7340032 bytes on host: CUDA_ERROR_OUT_OF_MEMORY\n",
        "host",
        7 * MIB,
    ),
    "compiler": ("cc1plus: out of memory allocating 7340032 bytes\n", None, 7 * MIB),
    "rust": ("memory allocation of 7340032 bytes failed\n", None, 7 * MIB),
}


@pytest.mark.parametrize("package", RAISED)
def test_reads_memory_and_size_from_the_words(package):
    error, memory, requested = RAISED[package]
    found = read(from_package(package, error))
    assert (found.memory, found.requested_bytes, found.certain) == (memory, requested, True)
    assert found.command is None
    assert "fullres cannot help" in words(found)


@pytest.mark.parametrize("name", UNSETTLED)
def test_hedges_where_the_words_do_not_settle_it(name):
    log, memory, requested = UNSETTLED[name]
    found = read(log)
    assert (found.memory, found.requested_bytes, found.certain) == (memory, requested, False)
    assert found.command is None


@pytest.mark.parametrize("form", ["wrapped", "cut mid-word", "joined", "html", "rank"])
def test_a_mangled_log_is_never_certain_and_wrong(form):
    for package, (error, memory, _) in RAISED.items():
        found = read(FORMS[form](from_package(package, error)))
        assert found.memory == memory or not found.certain, package


@pytest.mark.parametrize(
    "line",
    [
        "Allocation on device 0 took 3 ms",
        "memory allocation: 3.1 GB on GPU 0",
        "[TRT] [W] Skipping tactic 8 due to insufficient memory on requested size of 7340032",
        "Tip: lower the batch size if the GPU runs out of memory.",
        "OSError: [Errno 28] No space left on device",
        "ValueError: memory allocation policy 'gpu' is not known",
    ],
)
def test_talk_of_memory_is_no_certain_failure(line):
    found = read(line + "\n")
    assert found.memory is None or not found.certain
    assert read(line + "\n" + raised(cuda())).cause == "step_too_large"


def test_only_pytorchs_own_failure_gets_a_budget():
    found = read(from_package("torch", "RuntimeError: bad allocation"))
    assert (found.memory, found.command) == ("host", "fullres run --budget auto /home/ana/fit.py")
