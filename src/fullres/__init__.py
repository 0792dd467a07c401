"""Train unedited PyTorch and TensorFlow code at full resolution inside a memory budget."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import FullresError, SpillError
from .version import __version__ as __version__

if TYPE_CHECKING:
    from .api import Run, budget
    from .diagnostics.report import Report
    from .io.info import ImageInfo
    from .io.reading import iminfo, imread
    from .io.writing import imwrite
    from .memory.oom import BudgetError
    from .tools.estimate.api import estimate
    from .tools.estimate.result import Estimate
    from .tools.explain import Explanation, explain
    from .tools.verify.api import verify
    from .tools.verify.result import Verification

__all__ = [
    "BudgetError",
    "Estimate",
    "Explanation",
    "FullresError",
    "ImageInfo",
    "Report",
    "Run",
    "SpillError",
    "Verification",
    "budget",
    "estimate",
    "explain",
    "iminfo",
    "imread",
    "imwrite",
    "verify",
]

# These are imported on first use, so that `fullres --help` and `fullres explain` need no PyTorch.
_HOMES = {
    "BudgetError": ".memory.oom",
    "Estimate": ".tools.estimate.result",
    "Explanation": ".tools.explain",
    "ImageInfo": ".io.info",
    "Report": ".diagnostics.report",
    "Run": ".api",
    "Verification": ".tools.verify.result",
    "budget": ".api",
    "estimate": ".tools.estimate.api",
    "explain": ".tools.explain",
    "iminfo": ".io.reading",
    "imread": ".io.reading",
    "imwrite": ".io.writing",
    "verify": ".tools.verify.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fullres' has no attribute {name!r}")
    try:
        return getattr(import_module(_HOMES[name], __name__), name)
    except (AttributeError, ImportError, TypeError) as error:
        # A PyTorch that is too old lacks names that the engine imports. This says what to install.
        if not isinstance(error, ModuleNotFoundError) or error.name != "torch":
            import_module(".launch.torch_install", __name__).require_torch()
        raise


def __dir__() -> list[str]:
    return __all__
