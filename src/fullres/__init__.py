"""Train unedited PyTorch code at full resolution inside a memory budget."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import FullresError, SpillError

if TYPE_CHECKING:
    from .front.api import Run, budget
    from .front.estimating.function import estimate
    from .front.estimating.result import Estimate
    from .front.explaining import Explanation, explain
    from .front.report import Report
    from .front.verifying.function import verify
    from .front.verifying.result import Verification
    from .store.shortage import BudgetError

__all__ = [
    "BudgetError",
    "Estimate",
    "Explanation",
    "FullresError",
    "Report",
    "Run",
    "SpillError",
    "Verification",
    "budget",
    "estimate",
    "explain",
    "verify",
]

# Imported on first use, so that `fullres --help` and `fullres explain` need no PyTorch.
_HOMES = {
    "BudgetError": ".store.shortage",
    "Estimate": ".front.estimating.result",
    "Explanation": ".front.explaining",
    "Report": ".front.report",
    "Run": ".front.api",
    "Verification": ".front.verifying.result",
    "budget": ".front.api",
    "estimate": ".front.estimating.function",
    "explain": ".front.explaining",
    "verify": ".front.verifying.function",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fullres' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
