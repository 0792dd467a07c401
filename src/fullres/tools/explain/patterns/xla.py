"""XLA, which runs under JAX, under TensorFlow's `jit_compile` and on every TPU."""

from ..failure import Failure, Framework, Kind, Weight
from .registry import SIZE, Hit, message, to_bytes


def _framework(hit: Hit) -> Framework:
    if "XlaRuntimeError" in hit.before(200) or "JaxRuntimeError" in hit.before(200):
        return "jax"
    return hit.framework() or "jax"


@message(
    rf"Out of memory while trying to allocate {SIZE}",
    *(rf"{lead}: Out of memory allocating {SIZE}" for lead in ("EXHAUSTED", "computation")),
    rf"Failed to allocate request for {SIZE}",
    rf"Attempting to (?:allocate|reserve) {SIZE} .{{0,30}}? That was not possible",
)
def _allocation(hit: Hit) -> Failure:
    on_host = "memoryallocating" in hit.match[0]
    # The autotuner logs the same words for an algorithm that it then passes over.
    logged = ".cc:" in hit.before(120) and "Error:" not in hit.before(60)
    return Failure(
        Kind.HOST_FULL if on_host else Kind.DEVICE_FULL,
        Weight.LOGGED if logged else Weight.FATAL,
        _framework(hit),
        backend="TPU" if hit.match[0].startswith("Attempting") else None,
        requested=to_bytes(hit.match[1]),
    )


@message(rf"memory space hbm\. Used {SIZE} of {SIZE}")
def _tpu_program(hit: Hit) -> Failure:
    return Failure(
        Kind.DEVICE_FULL,
        framework=_framework(hit),
        backend="TPU",
        requested=to_bytes(hit.match[1]),
        capacity=to_bytes(hit.match[2]),
        outside=0,
    )
