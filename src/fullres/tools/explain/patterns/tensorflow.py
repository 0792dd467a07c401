"""TensorFlow's op errors, and the figures that its allocator prints long before them."""

import re
from dataclasses import dataclass, replace

from ..failure import Failure, Framework, Kind, Weight
from .registry import DTYPE, SHAPE, SIZE, Hit, array_bytes, fixed, message, to_bytes, to_shape

_EXHAUSTED = r"(?:Resource exhausted | RESOURCE_EXHAUSTED):"
_SMALLEST_DATA_SET = 256 << 20  # bytes. A smaller copy that fails is a batch, on a full GPU.
_KERNEL_WARNING = re.compile(
    rf"\.cc:\d+\] (?:OP_REQUIRES failed at .{{1,80}}:)? {_EXHAUSTED} $", re.VERBOSE
)
_ALLOCATOR = rf"Allocator \((\w{{1,40}})\) ran out of memory trying to allocate {SIZE}"
_HARMLESS = r"(?:with freed_by_count=\d+)? \.? The caller indicates"
_REQUEST = re.compile(rf"{_ALLOCATOR} (?![iB]* {_HARMLESS})", re.VERBOSE)
_STATS = re.compile(r"Limit: (\d{1,20}) .{0,200}? InUse: (\d{1,20})", re.VERBOSE)
_CARD = re.compile(
    rf"""(?:totalMemory | Total memory | deviceMemorySize): {SIZE}
    (?: (?:freeMemory | Free memory): {SIZE})?""",
    re.VERBOSE,
)


def _kind(place: str) -> Kind:
    return Kind.HOST_FULL if re.search("cpu|host", place, re.IGNORECASE) else Kind.DEVICE_FULL


@message(rf"OOM when allocating tensor (?:with|of) shape \[{SHAPE}\] (?:and type {DTYPE})?")
def _op_error(hit: Hit) -> Failure:
    shape, text = to_shape(hit.match[1]), hit.onward()
    # 1.5 prints no type, but the node that follows has one.
    node_type = re.search(r"[\[,](?:Dst)?T=DT_([A-Z]+\d*)", text)
    dtype = hit.match[2] or (node_type[1].lower() if node_type else "float")
    allocator = re.search(r"byallocator(\w{1,12})", text[:400])
    return Failure(
        _kind(allocator[1] if allocator else ""),
        # Each op that fails logs a warning. Only one of them is raised.
        Weight.LOGGED if _KERNEL_WARNING.search(hit.before(150)) else Weight.FATAL,
        "tensorflow",
        requested=array_bytes(shape, dtype),
        shape=shape,
        dtype=dtype,
    )


@message(_ALLOCATOR)
def _allocator(hit: Hit) -> Failure:
    framework: Framework = "jax" if hit.framework() == "jax" else "tensorflow"
    if not _REQUEST.match(hit.passage.squeezed, hit.position):
        return Failure(Kind.WARNING_ONLY, Weight.HARMLESS, framework)
    return Failure(_kind(hit.match[1]), Weight.SYMPTOM, framework, requested=to_bytes(hit.match[2]))


fixed(
    Failure(Kind.DEVICE_FULL, Weight.LOGGED, "tensorflow"),
    r"ResourceExhaustedError: (?:\{\{[^}]{0,300}\}\})? failed to allocate memory",
    r"failed to allocate memory \[\[",
    r"Dst tensor is not initialized",
)
fixed(Failure(Kind.WHOLE_DATA_SET, framework="tensorflow"), r"_EagerConst: Dst tensor is not")
fixed(
    Failure(Kind.LIBRARY_FAILED, Weight.SYMPTOM, "tensorflow", detail="cuDNN found no algorithm"),
    r"Failed to get convolution algorithm",
    r"No algorithm worked!",
)
fixed(
    Failure(Kind.RAGGED_BATCH, framework="tensorflow"),
    # Single images of 1, 3 or 4 channels. Feature maps that do not match are a bug in the model.
    r"ConcatOp : Dimensions? (?:\d+ in both shapes must be equal | of inputs should match)"
    r": shape\[0\] = \[1,[\d,]+,[134]\]",
    r"Cannot batch tensors with different shapes",
    r"Cannot add tensor to the batch: number of elements does not match",
)


@dataclass
class BfcPool:
    """What the log has said so far about the card and the allocator's pool on it."""

    card: re.Match[str] | None = None
    stats: re.Match[str] | None = None
    request: re.Match[str] | None = None

    def read(self, text: str, start: int, failure_at: int) -> None:
        """Keeps the latest figures before the failure, or else the first ones after it."""
        self.card = self.card or _CARD.search(text, start)
        self.stats = _nearest(_STATS, text, start, failure_at, self.stats)
        self.request = _nearest(_REQUEST, text, start, failure_at, self.request)

    def complete(self, failure: Failure) -> Failure:
        on_gpu = failure.kind in (Kind.DEVICE_FULL, Kind.WHOLE_DATA_SET)
        if not on_gpu or failure.framework not in ("tensorflow", "jax") or failure.backend == "TPU":
            return failure
        if failure.requested is None and failure.shape is None and self.request:
            failure = replace(failure, requested=to_bytes(self.request[2]))
        if failure.requested is not None and failure.requested < _SMALLEST_DATA_SET:
            failure = replace(failure, kind=Kind.DEVICE_FULL)
        total = to_bytes(self.card[1]) if self.card else None
        free_at_start = to_bytes(self.card[2]) if self.card and self.card[2] else None
        if self.stats:
            limit, held = int(self.stats[1]), int(self.stats[2])
            failure = replace(failure, cap=limit, held=held, idle=max(0, limit - held))
        capacity = total or failure.cap
        available = failure.cap if free_at_start is None else free_at_start
        if capacity is None or available is None:
            return replace(failure, capacity=capacity)
        return replace(failure, capacity=capacity, outside=max(0, capacity - available))


def _nearest(
    pattern: re.Pattern[str], text: str, start: int, end: int, known: re.Match[str] | None
) -> re.Match[str] | None:
    for found in pattern.finditer(text, start):
        if found.start() >= end:
            return known or found
        known = found
    return known
