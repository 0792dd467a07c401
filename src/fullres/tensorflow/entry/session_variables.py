"""The variables of one session of TensorFlow 1, as far as a GPU holds their values."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any
from weakref import proxy

from ..core import op_types, tf_private
from ..core.attributes import TORCH_TYPES
from ..core.tf_private import tf
from ..core.values import Handle, Value
from ..graph.session_copy import add_stand_in, empty_like, new_scope
from ..interpreter.variables import Variable, VariableStore


class SessionVariables(VariableStore):
    """A variable's handle is its op. Ops that read and assign it are added to the graph once."""

    def __init__(self, tf_session: Any) -> None:
        super().__init__()
        self.tf_session, self.graph = proxy(tf_session), tf_session.graph
        self._by_name: dict[str, Variable | None] = {}
        self._prefixes: dict[Variable, str] = {}  # of the names of the added ops

    def find(self, handle: Any) -> Variable | None:
        return self.named(handle.name) if type(handle) is Handle else None

    def named(self, name: str) -> Variable | None:
        """Return the variable whose handle is the tensor of this name."""
        if name not in self._by_name:
            op, variable = self.graph.get_tensor_by_name(name).op, None
            if op.type in op_types.VARIABLES and _type_of(op) in TORCH_TYPES:
                key = op.get_attr("container"), op.get_attr("shared_name") or op.name.encode()
                is_shared = any("Dataset" in each.type for each in op.outputs[0].consumers())
                # Other processes can reach the variables of a session that has a target.
                new = Variable(op, is_shared=is_shared or bool(self.tf_session.sess_str))
                variable = self.variables.setdefault(key, new)
            self._by_name[name] = variable
        return self._by_name[name]

    def all_named(self, names: Iterable[str]) -> list[Variable]:
        return [variable for variable in map(self.named, names) if variable]

    def preload(self, variables: Sequence[Variable]) -> None:
        """Fetch in one call of the session what would take one for each."""
        with self.lock, suppress(tf.errors.FailedPreconditionError):
            missing = [each for each in variables if each.value is None and not each.is_shared]
            for variable, value in zip(missing, self._read(missing)):
                variable.value = value

    def _fetch(self, variable: Variable, dtype: int) -> Value | None:
        try:
            return self._read([variable])[0]
        except tf.errors.FailedPreconditionError:
            return None

    def _read(self, variables: Sequence[Variable]) -> list[Value]:
        fetches = [f"{prefix}_read:0" for prefix in self._prefixes_of(variables)]
        arrays = tf_private.session_run(self.tf_session, {}, fetches, []) if fetches else []
        return [Value.of_array(a, _type_of(each.handle)) for a, each in zip(arrays, variables)]

    def _assign(self, values: dict[Variable, Value]) -> None:
        prefixes = self._prefixes_of(list(values))
        feeds = {f"{p}_new:0": value.array() for p, value in zip(prefixes, values.values())}
        tf_private.session_run(self.tf_session, feeds, [], [f"{p}_assign" for p in prefixes])

    def _prefixes_of(self, variables: Sequence[Variable]) -> list[str]:
        if new := [each for each in dict.fromkeys(variables) if each not in self._prefixes]:
            definition, scope = empty_like(self.graph), new_scope(self.graph)
            handles = {f"v{i}:0": each.handle.outputs[0] for i, each in enumerate(new)}
            for i, each in enumerate(new):
                _add_access(definition, f"v{i}", each.handle)
            tf_private.extend_graph(self.graph, definition, handles, scope)
            self._prefixes |= {each: f"{scope}/v{i}" for i, each in enumerate(new)}
        return [self._prefixes[each] for each in variables]


def _type_of(op: Any) -> int:
    return op.get_attr("dtype").as_datatype_enum


def _add_access(definition: Any, name: str, op: Any) -> None:
    add_stand_in(definition, name, op.outputs[0].dtype.as_datatype_enum)
    is_resource, dtype, add = op.type == "VarHandleOp", _type_of(op), definition.node.add
    add(name=f"{name}_new", op="Placeholder").attr["dtype"].type = dtype
    reader, writer = (
        ("ReadVariableOp", "AssignVariableOp") if is_resource else ("Identity", "Assign")
    )
    read = add(name=f"{name}_read", op=reader, input=[name])
    assign = add(name=f"{name}_assign", op=writer, input=[name, f"{name}_new"])
    for node in (read, assign):
        node.attr["dtype" if is_resource else "T"].type = dtype
    if not is_resource:
        assign.attr["validate_shape"].b = False
