"""Keeps the values of variables on the GPU between calls. TensorFlow's copies may lag behind.

    call ──writes──► Transaction ──commit──► VariableStore ──write_back──► TensorFlow

Whoever hands a variable to one of TensorFlow's own kernels must `write_back` or `release` it first.
"""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

from ..core.values import Value
from .placement import Placement


@dataclass(eq=False, slots=True)
class Variable:
    handle: Any  # by which its store reaches TensorFlow's copy
    value: Value | None = None  # None if only TensorFlow has it
    is_ahead: bool = False  # of TensorFlow's copy
    is_shared: bool = False  # A data set has it, whose threads use it past the hooks.


class VariableStore(ABC):
    """Owns the variables of eager execution, or those of one session."""

    def __init__(self) -> None:
        self.variables: dict[Any, Variable] = {}
        self.lock = threading.RLock()
        _stores.add(self)

    @abstractmethod
    def find(self, handle: Any) -> Variable | None:
        """Return the variable that a value in a graph stands for, or None for any other value."""

    @abstractmethod
    def _fetch(self, variable: Variable, dtype: int) -> Value | None:
        """Return TensorFlow's copy, or None if reading it is an error."""

    @abstractmethod
    def _assign(self, values: dict[Variable, Value]) -> None:
        """Overwrite TensorFlow's copies."""

    def load(self, variable: Variable, dtype: int) -> Value | None:
        with self.lock:
            if variable.value is None:
                variable.value = self._fetch(variable, dtype)
            return variable.value

    def write_back(self, variables: Iterable[Variable]) -> None:
        """Bring TensorFlow's copies up to date."""
        ahead = {each: value for each in variables if (value := each.value) and each.is_ahead}
        if not ahead:
            return
        # A D2H copy takes the engine's lock, so it must not hold this one.
        copies = {each: Value.of_array(v.copy_to_host(), v.dtype) for each, v in ahead.items()}
        with self.lock:
            self._assign({each: copy for each, copy in copies.items() if each.is_ahead})
            for each, value in ahead.items():
                each.is_ahead = each.is_ahead and each.value is not value

    def release(self, variables: Sequence[Variable], for_good: bool = False) -> None:
        """Leave variables to TensorFlow, which may change them now, or at any time `for_good`."""
        self.write_back(variables)
        with self.lock:
            for each in variables:
                each.is_shared = each.is_shared or for_good
                each.value = each.value if each.is_ahead else None

    def release_all(self) -> None:
        self.release(list(self.variables.values()))


class Transaction:
    """The writes of one call, which take effect all at once or not at all."""

    def __init__(
        self, placement: Placement, store: VariableStore, hold_signals: Callable[[], None]
    ) -> None:
        self.placement, self.store, self.hold_signals = placement, store, hold_signals
        self.writes: dict[Variable, Value] = {}
        self._shared: list[Variable] = []

    def read(self, variable: Variable, dtype: int) -> Value | None:
        """Return the latest value, or None if the variable has none of this type."""
        value = self.writes.get(variable) or variable.value
        if value is None:
            value = self.store.load(variable, dtype)
            if variable.is_shared:
                self._shared.append(variable)
        if value is None or value.dtype != dtype:
            return None
        if value.tensor is None and value.is_floating and not value.is_constant:
            value.is_shared = False
            self.placement.load_variable(value)
        return value

    def commit(self) -> None:
        if not (writes := self.writes):
            return
        self.placement.evaluate(list(writes.values()))  # This can fail, and then nothing changes.
        for variable, value in writes.items():
            if value.is_shared and not value.is_constant:  # The program may write to its array.
                writes[variable] = Value.of_array(value.copy_to_host(), value.dtype)
        self.hold_signals()  # until the call ends, or comes to more layers
        with self.store.lock:
            for variable, value in writes.items():
                variable.value, variable.is_ahead = value, True
        writes.clear()
        self.close()

    def close(self) -> None:
        """Give back the variables that are only borrowed from TensorFlow."""
        shared, self._shared = self._shared, []
        self.store.release(shared)


_stores: WeakSet[VariableStore] = WeakSet()


def _before_fork() -> None:
    """A forked child cannot reach the GPU."""
    for store in list(_stores):
        store.write_back(list(store.variables.values()))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)
