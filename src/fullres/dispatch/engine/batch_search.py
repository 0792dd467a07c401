"""Ends a search for the largest batch, which waits for an error that a budget never gives.

Such a search would go on until host memory and the disk are full. It is recognised by its frame on
the stack, since programs import these functions by name, long before a budget could patch them.
"""

import sys
from collections.abc import Callable
from traceback import walk_stack
from typing import Any, NamedTuple

from ...sizes import format_size
from ..storage.table import StorageTable


class _Search(NamedTuple):
    variable: str  # the local that tells the batch which is being tried
    batch_of: Callable[[Any], int]
    most: float  # the share of the budget that may be out of memory


_LIGHTNING = _Search("new_size", int, 2)
_SEARCHES = {  # by package and function
    **{
        (package, function): _LIGHTNING
        for package in ("lightning", "pytorch_lightning")
        for function in ("_run_power_scaling", "_run_binsearch_scaling", "_run_binary_scaling")
    },
    ("accelerate", "decorator"): _Search("batch_size", int, 2),
    # This one fits a line to the memory of each batch, so any spill would bend the line.
    ("ultralytics", "profile_ops"): _Search("x", len, 0),
    ("ultralytics", "profile"): _Search("x", len, 0),
}
_OPS_APART = 16


class BatchSearch:
    """Looks at the stack now and then, while storages are virtual."""

    def __init__(self, storages: StorageTable) -> None:
        self.storages, self._ops, self._highest = storages, 0, 0

    def excess(self) -> str | None:
        """Return why this batch is too large, if a search is trying it. A batch of one never is."""
        self._ops += 1
        away = self.storages.virtual_bytes
        if self._ops % _OPS_APART**2 and away <= self._highest + self._highest // _OPS_APART:
            return None
        self._highest = away
        for frame, _ in walk_stack(sys._getframe()):
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            search = _SEARCHES.get((package, frame.f_code.co_name))
            if search is not None and search.variable in frame.f_locals:
                batch, pool = search.batch_of(frame.f_locals[search.variable]), self.storages.pool
                if batch > 1 and away > search.most * pool.limit:
                    self._highest = 0
                    return (
                        f"{package} is searching for the largest batch, and one of {batch} exceeds "
                        f"the budget of {format_size(pool.limit)} by {format_size(away)} or more. "
                        "To train with that batch all the same, turn the search off."
                    )
        return None
