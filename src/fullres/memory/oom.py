"""The error for work that cannot be made to fit."""

import torch

from ..errors import FullresError

_REFUSALS = (
    "unable to find an engine",  # cuDNN swallows OOMs until it has no plan left
    "Unable to find a valid cuDNN algorithm",
    "NVML_SUCCESS == r INTERNAL ASSERT FAILED",  # on MIG, wording the OOM fails
)


class BudgetError(FullresError, torch.OutOfMemoryError):
    """An op cannot run inside the budget. The message names a budget that would do."""

    __module__ = "fullres"


def is_oom(error: RuntimeError) -> bool:
    """Return whether the device's allocator has refused a request, in whatever words."""
    return isinstance(error, torch.OutOfMemoryError) or any(w in str(error) for w in _REFUSALS)


def is_pinning_refused(error: RuntimeError) -> bool:
    """Return whether an op on the host failed because the driver would pin no more memory."""
    return "error: out of memory" in str(error)


class InternalOOM(Exception):
    """`need` bytes could not be freed. The dispatcher makes a `BudgetError` of this."""

    def __init__(self, need: int, origin: object = None) -> None:
        super().__init__(need)
        self.need, self.origin = need, origin
