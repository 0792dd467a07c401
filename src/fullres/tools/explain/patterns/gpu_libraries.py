"""Status codes of the driver and of CUDA's libraries, which every framework passes on."""

from ..failure import Failure, Framework, Kind, Weight
from .registry import Hit, fixed, message


def _framework(hit: Hit) -> Framework | None:
    wrappers = ("CUDAerror:", "cuDNNerror:", "cuFFTerror:", "cusolvererror:", "HIPerror:")
    return "pytorch" if hit.before(20).endswith(wrappers) else hit.framework()


@message(
    r"CU(?:BLAS|DNN|SOLVER|SPARSE|RAND)_STATUS_ (?:ALLOC(?:ATION)?_FAILED | NOT_INITIALIZED"
    r"| INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED | INTERNAL_ERROR (?!_) | EXECUTION_FAILED)",
    r"CUDNN_STATUS_NOT_SUPPORTED (?=\.This)",  # what PyTorch raises, also for a huge tensor
    r"CUFFT_ (?:ALLOC_FAILED | INTERNAL_ERROR | EXEC_FAILED)",
    r"HIP(?:BLAS_STATUS|FFT)_ALLOC_FAILED",
)
def _status(hit: Hit) -> Failure:
    framework = _framework(hit)
    # TensorFlow and JAX log these and go on, to another algorithm or to an error of their own.
    raised = framework == "pytorch" and "Planfailedwith" not in hit.before(200)
    if "ALLOC" in hit.match[0]:
        weight = Weight.FATAL if raised else Weight.SYMPTOM
        return Failure(Kind.DEVICE_FULL, weight, framework, backend="CUDA", guessed=not raised)
    weight = Weight.SYMPTOM if raised else Weight.VAGUE
    return Failure(Kind.LIBRARY_FAILED, weight, framework, detail=hit.match[0])


def _passed_on(kind: Kind, *patterns: str) -> None:
    message(*patterns)(lambda hit: Failure(kind, framework=_framework(hit)))


_passed_on(Kind.WRONG_BUILD, r"no kernel image is available for execution")
_passed_on(Kind.ILLEGAL_ACCESS, r"an illegal memory access was encountered")
_passed_on(Kind.KERNEL_TOO_LARGE, r"out of resource: (?:shared memory | threads | registers)")
_passed_on(Kind.KERNEL_TOO_LARGE, r"too many resources requested", r"uses too much shared data")
fixed(
    Failure(Kind.WRONG_BUILD, framework="pytorch"),
    r"Error: Torch not compiled with CUDA enabled",
    r"Error: The NVIDIA driver on your system is too old",
    r"Error: Found no NVIDIA driver",
)
