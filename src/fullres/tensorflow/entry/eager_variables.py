"""The variables of eager execution, as far as a GPU holds their values."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from typing import Any
from weakref import finalize

from ..core import tf_private
from ..core.attributes import RESOURCE
from ..core.tf_private import EagerTensor, ResourceVariable, tf
from ..core.values import Value
from ..interpreter.variables import Variable, VariableStore

_ONLY_READING = {"ReadVariableOp", "ResourceGather", "ResourceGatherNd"}


class EagerVariables(VariableStore):
    """Knows a variable by the name of its resource, since several tensors can be its handle."""

    def __init__(self) -> None:
        super().__init__()
        self._by_handle: dict[int, Variable | None] = {}
        self._holders = Counter[str]()  # how many of the program's handles are known
        self._orphans: deque[str] = deque()  # One of their handles has ended.
        self.before_op("Dataset", tf_private.captured_by_datasets())

    def find(self, handle: Any) -> Variable | None:
        is_handle = type(handle) is Value and handle.dtype == RESOURCE
        return self._of_handle(handle.eager()) if is_handle else None

    def before_op(self, op_type: str, arguments: Iterable[Any]) -> None:
        """Get ready for an op that the program calls, or for a function with this op in it."""
        is_kept = "Dataset" in op_type
        if self._orphans:
            self.collect()
        if (self.variables or is_kept) and (found := self._of_handles(self._handles(arguments))):
            if op_type in _ONLY_READING:
                self.write_back(found)
            else:
                self.release(found, for_good=is_kept)

    def collect(self) -> None:
        """Let go of the variables that have probably ended. Another handle may still read one."""
        for name in iter(self._next_orphan, None):
            if (variable := self.variables.get(name)) is not None:
                self.release([variable])
                with self.lock:
                    self._holders[name] -= 1
                    if not self._holders[name] and variable.value is None:
                        del self.variables[name], self._holders[name]
                        variable.handle = None

    def _next_orphan(self) -> str | None:
        with self.lock:
            return self._orphans.popleft() if self._orphans else None

    def _handles(self, arguments: Iterable[Any]) -> Iterator[Any]:
        """An op's fast path also takes whole variables, and reads them in C++."""
        for argument in arguments:
            kind = type(argument)
            if kind is EagerTensor:
                if tf_private.type_of(argument) == RESOURCE:
                    yield argument
            elif kind is list or kind is tuple:
                if argument and type(argument[0]) is not int:
                    yield from self._handles(argument)
            elif isinstance(argument, ResourceVariable):
                yield from self._handles([tf_private.handle_of(argument)])

    def _of_handles(self, handles: Iterable[Any]) -> list[Variable]:
        return [variable for variable in map(self._of_handle, handles) if variable]

    def _of_handle(self, handle: Any) -> Variable | None:
        if (key := id(handle)) not in self._by_handle:
            with self.lock:
                name, variable = tf_private.variable_name(handle), None
                if name is not None:
                    new = Variable(tf_private.new_identity(handle))
                    variable = self.variables.setdefault(name, new)
                    self._holders[name] += 1
                self._by_handle[key] = variable
                finalize(handle, _forget, self._by_handle, key, self._orphans, name).atexit = False
        return self._by_handle[key]

    def _fetch(self, variable: Variable, dtype: int) -> Value | None:
        try:
            (read,) = tf_private.execute("ReadVariableOp", [variable.handle], ("dtype", dtype), 1)
        except tf.errors.OpError:
            return None
        return Value.of_eager(read)

    def _assign(self, values: dict[Variable, Value]) -> None:
        for variable, value in values.items():
            inputs = [variable.handle, value.eager()]
            tf_private.execute("AssignVariableOp", inputs, ("dtype", value.dtype), 0)


def _forget(by_handle: dict[int, Any], key: int, orphans: deque[str], name: str | None) -> None:
    del by_handle[key]
    if name is not None:
        orphans.append(name)
