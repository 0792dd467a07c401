"""The facts that a log gives about one failure."""

from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from typing import Literal

Framework = Literal["pytorch", "tensorflow", "jax", "numpy", "python", "os"]
Memory = Literal["device", "host", "shared"]
Cause = Literal[
    "step_too_large",
    "fragmentation",
    "other_process",
    "host_memory",
    "shared_memory",
    "ragged_batch",
    "not_memory",
    "unknown",
]
BEYOND_COUNTING = "more than 1 EB"  # what PyTorch prints in place of the size of such a request


class Weight(IntEnum):
    """How well a message accounts for the end of a run. The first of the heaviest is explained."""

    NOTHING = auto()
    HARMLESS = auto()  # a warning that says the run goes on
    BUG = auto()  # an exception that is known to have another cause than memory
    OTHER_ERROR = auto()  # an exception that no template knows
    VAGUE = auto()  # speaks of memory, in no known format
    SYMPTOM = auto()  # a later message may give the reason
    LOGGED = auto()  # an allocation failed, but the program may have caught that
    RAISED = auto()  # an allocation failed for good, in a library that has no template
    FATAL = auto()


@dataclass(frozen=True, eq=False)  # Kinds with equal values would be aliases.
class Diagnosis:
    memory: Memory | None
    cause: Cause
    certain: bool  # whether the log itself settles `memory`


class Kind(Enum):
    """What happened, at the level of detail at which the advice differs."""

    DEVICE_FULL = Diagnosis("device", "unknown", True)
    WHOLE_DATA_SET = Diagnosis("device", "unknown", True)
    BUDGET_TOO_SMALL = Diagnosis(None, "step_too_large", True)
    INDEX_LIMIT = Diagnosis(None, "step_too_large", True)
    ABSURD_SIZE = Diagnosis(None, "unknown", False)
    KERNEL_TOO_LARGE = Diagnosis(None, "not_memory", True)
    WRONG_BUILD = Diagnosis(None, "not_memory", True)
    LIBRARY_FAILED = Diagnosis("device", "unknown", False)
    ILLEGAL_ACCESS = Diagnosis(None, "unknown", False)
    HOST_FULL = Diagnosis("host", "host_memory", True)
    LOADER_FULL = Diagnosis("host", "host_memory", True)
    PINNING_FAILED = Diagnosis("host", "host_memory", False)
    ARRAY_TOO_LARGE = Diagnosis("host", "host_memory", True)
    TOO_MANY_MAPPINGS = Diagnosis("host", "host_memory", False)
    MAPPING_TOO_LARGE = Diagnosis("host", "host_memory", True)
    COMMIT_LIMIT = Diagnosis("host", "host_memory", True)
    KERNEL_KILL = Diagnosis("host", "host_memory", True)
    JOB_LIMIT = Diagnosis("host", "host_memory", True)
    KILLED = Diagnosis("host", "host_memory", False)
    WORKER_KILLED = Diagnosis("host", "host_memory", False)
    SHM_FULL = Diagnosis("shared", "shared_memory", True)
    BUS_ERROR = Diagnosis("shared", "shared_memory", False)
    RAGGED_BATCH = Diagnosis(None, "ragged_batch", True)
    BATCH_OF_ONE = Diagnosis(None, "not_memory", False)
    DEVICE_ASSERT = Diagnosis(None, "not_memory", True)
    UNREAD_MEMORY_ERROR = Diagnosis(None, "unknown", False)
    BUG = Diagnosis(None, "not_memory", False)
    OTHER_ERROR = Diagnosis(None, "unknown", False)
    WARNING_ONLY = Diagnosis(None, "not_memory", True)
    NO_ERROR = Diagnosis(None, "unknown", False)


@dataclass(frozen=True)
class Failure:
    """One failure. Sizes are in bytes, and None where the log does not give them."""

    kind: Kind
    weight: Weight = Weight.FATAL
    framework: Framework | None = None
    backend: str | None = None  # CUDA, HIP, XPU, MPS, DirectML or TPU
    guessed: bool = False  # the message does not settle which memory, or that it ended the run
    requested: int | None = None
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    capacity: int | None = None
    cap: int | None = None  # a limit on this process, below the capacity
    held: int | None = None  # in live tensors; for a killed process, resident
    idle: int | None = None  # reserved by the allocator and holding nothing
    free: int | None = None
    outside: int | None = None  # in use, but not by this allocator
    own_outside: int | None = None  # the part of `outside` within this very process
    detail: str | None = None  # a name or phrase from the log that the advice repeats
    remark: str | None = None  # a sentence that explains a misleading message
