"""Reads a function or part of a session's graph as linked ops, with its calls inlined."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, chain
from typing import Any, NamedTuple

from ..core import op_types, tf_private
from ..core.attributes import Attributes, attributes_of, types_of
from ..core.op_types import Role
from ..core.tf_private import Stack, Stacks, tf


class Output(NamedTuple):
    op: "GraphOp"
    position: int


@dataclass(eq=False, slots=True)
class GraphOp:
    """One op of a graph. Its name is unique there, and begins with those of the inlined calls."""

    name: str
    type: str
    role: Role
    types: list[int]  # of its outputs
    inputs: list[Output] = field(default_factory=list, repr=False)
    controls: "list[GraphOp]" = field(default_factory=list, repr=False)
    attrs: Attributes = field(default_factory=dict)
    node_def: Any = None
    stack: Callable[[], Stack] = tuple
    bodies: "list[Subgraph]" = field(default_factory=list, repr=False)
    in_session: bool = False  # whether the session's graph has this very op, under this name
    is_compiled: bool = False  # whether XLA would run it


@dataclass
class Subgraph:
    """Its ops are in the order in which the program made them, and each of them has to run."""

    arguments: list[GraphOp]
    ops: list[GraphOp]
    results: list[Output]


class Library(NamedTuple):
    """Looks up a function's definition, and the stack of one of its ops, by their names."""

    definition: Callable[[str], Any]
    stack: Stacks


def argument(name: str, dtype: int) -> GraphOp:
    return GraphOp(name, "Placeholder", Role.ARGUMENT, [dtype])


def forwarding(name: str, inputs: Sequence[Output], controls: Iterable[GraphOp] = ()) -> GraphOp:
    """Return an op that passes its inputs on, once its controls have run."""
    types = [op.types[position] for op, position in inputs]
    return GraphOp(name, "IdentityN", Role.FORWARD, types, list(inputs), list(controls))


def read_function(name: str, prefix: str = "") -> Subgraph:
    """Return the graph of a function that eager code calls, with a prefix to its ops' names."""
    library = Library(tf_private.function_def, tf_private.function_stacks())
    return _Reader(library).function(name, prefix, False)


def read_session(
    graph: Any, feeds: Sequence[str], fetches: Sequence[str], targets: Sequence[str]
) -> Subgraph:
    """Return what one call of `Session.run` executes."""
    library = Library(
        partial(tf_private.graph_function_def, graph),
        partial(tf_private.graph_function_stack, graph),
    )
    return _Reader(library).session(graph, feeds, fetches, targets)


class _Reader:
    def __init__(self, library: Library) -> None:
        self.library = library
        self.ops: list[GraphOp] = []
        self.returned: dict[GraphOp, list[Output]] = {}  # by each call that has been inlined
        self.effects: list[GraphOp] = []

    def function(self, name: str, prefix: str, compiled: bool) -> Subgraph:
        inputs = self.library.definition(name).signature.input_arg
        arguments = [argument(prefix + each.name, each.type) for each in inputs]
        results, effects = self._body(name, prefix, [Output(a, 0) for a in arguments], [], compiled)
        return self._finish(arguments, results, effects)

    def session(
        self, graph: Any, feeds: Sequence[str], fetches: Sequence[str], targets: Sequence[str]
    ) -> Subgraph:
        fed = {
            name: argument(name, graph.get_tensor_by_name(name).dtype.base_dtype.as_datatype_enum)
            for name in feeds
        }
        sources = needed_ops(graph, feeds, fetches, targets)
        made = {op.name: self._op(op.node_def, "", False) for op in sources}

        def output(name: str) -> Output:
            op, _, position = name.rpartition(":")
            return Output(fed[name], 0) if name in fed else Output(made[op], int(position))

        for source in sources:
            op = made[source.name]
            op.inputs = [output(tensor.name) for tensor in source.inputs]
            op.controls = [made[c.name] for c in source.control_inputs if c.name in made]
            op.stack, op.in_session = partial(tf_private.stack_of, source), True
        for op in made.values():
            self._add(op)
        return self._finish(list(fed.values()), [output(name) for name in fetches], made.values())

    def _body(
        self, name: str, prefix: str, inputs: Sequence[Output], controls: list[GraphOp],
        compiled: bool,
    ) -> tuple[list[Output], list[GraphOp]]:  # fmt: skip
        """Add a function's ops. Return its results, and the ops that it runs for their effects."""
        definition = self.library.definition(name)
        compiled = compiled or _must_compile(definition.attr)
        given = {each.name: given for each, given in zip(definition.signature.input_arg, inputs)}
        made = {node.name: self._op(node, prefix, compiled) for node in definition.node_def}

        def output(text: str) -> Output:
            if text in given:
                return given[text]
            node, group, position = text.split(":")
            return Output(made[node], self._offset(made[node], group) + int(position))

        for node in definition.node_def:
            op, after = made[node.name], [text[1:] for text in node.input if text[0] == "^"]
            op.inputs = [output(text) for text in node.input if text[0] != "^"]
            op.controls = [made[each] if each in made else given[each].op for each in after]
            if not op.inputs or op.role is not Role.KERNEL:
                op.controls += controls
            op.stack = partial(self.library.stack, name, node.name)
        for op in made.values():
            self._add(op)
        results = [output(definition.ret[each.name]) for each in definition.signature.output_arg]
        return results, [made[each] for each in definition.control_ret.values()]

    def _op(self, node: Any, prefix: str, compiled: bool) -> GraphOp:
        name = prefix + node.name
        if not tf_private.is_op(node.op):  # This is the old way to call a function.
            types = [each.type for each in self.library.definition(node.op).signature.output_arg]
            op = GraphOp(name, "PartitionedCall", Role.KERNEL, types, attrs={"f": node.op})
        else:
            definition, attrs = tf_private.op_def(node.op), attributes_of(node.op, node.attr)
            types = list(chain(*types_of(definition.output_arg, attrs)))
            role = op_types.role_of(node.op, definition.is_stateful)
            op = GraphOp(name, node.op, role, types, attrs=attrs)
        op.node_def, op.is_compiled = node, compiled or _must_compile(node.attr)
        return op

    def _offset(self, op: GraphOp, group: str) -> int:
        """Return the position of the first tensor in one of an op's named outputs."""
        if len(op.types) == 1:
            return 0
        if tf_private.is_op(op.node_def.op):
            outputs = tf_private.op_def(op.node_def.op).output_arg
        else:
            outputs = self.library.definition(op.node_def.op).signature.output_arg
        starts = accumulate(map(len, types_of(outputs, op.attrs)), initial=0)
        return dict(zip([each.name for each in outputs], starts))[group]

    def _add(self, op: GraphOp) -> None:
        if op.type in op_types.CALLS:
            self._inline(op)
            return
        if op.role is Role.FUNCTIONAL:
            attrs = op.attrs
            names = attrs.get("branches") or [
                attrs[key] for key in ("else_branch", "then_branch", "cond", "body") if key in attrs
            ]
            op.bodies = [
                _Reader(self.library).function(name, f"{op.name}/{i}/", op.is_compiled)
                for i, name in enumerate(names)
            ]
        self.ops.append(op)

    def _inline(self, call: GraphOp) -> None:
        """Put a function's ops in place of its call, which stays as the point where they end."""
        controls = call.controls
        if call.in_session:  # In a branch that is not taken, a dead input must stop the whole call.
            controls = [entry := forwarding(f"{call.name}/entry", call.inputs, controls)]
            call.inputs = [Output(entry, i) for i in range(len(call.inputs))]
            self.ops.append(entry)
        self.returned[call], effects = self._body(
            call.attrs["f"], f"{call.name}/", call.inputs, controls, call.is_compiled
        )
        call.type, call.role, call.inputs = "NoOp", Role.FORWARD, []
        call.controls = [*controls, *effects]
        self.ops.append(call)
        self.effects += effects

    def _finish(
        self, arguments: list[GraphOp], results: list[Output], effects: Iterable[GraphOp]
    ) -> Subgraph:
        def resolve(output: Output) -> Output:
            while output.op in self.returned:
                output = self.returned[output.op][output.position]
            return output

        for op in self.ops:
            op.inputs = list(map(resolve, op.inputs))
        results = list(map(resolve, results))
        needed = ancestors([*[op for op, _ in results], *effects, *self.effects])
        return Subgraph(arguments, [op for op in self.ops if op in needed], results)


def predecessors(op: GraphOp) -> list[GraphOp]:
    return [*[source for source, _ in op.inputs], *op.controls]


def ancestors(ops: Iterable[GraphOp]) -> set[GraphOp]:
    """Return these ops, and all that they depend on."""
    found, unseen = set[GraphOp](), list(ops)
    while unseen:
        if (op := unseen.pop()) not in found:
            found.add(op)
            unseen += predecessors(op)
    return found


def needed_ops(
    graph: Any, feeds: Sequence[str], fetches: Sequence[str], targets: Sequence[str]
) -> list[Any]:
    """Return the ops that a session's call runs, in their order. A fed placeholder never runs."""
    fed, found = set(feeds), set()
    wanted = [graph.get_tensor_by_name(name).op for name in fetches if name not in fed]
    wanted += map(graph.get_operation_by_name, targets)
    while wanted:
        op = wanted.pop()
        if op not in found and not (op.type == "Placeholder" and f"{op.name}:0" in fed):
            found.add(op)
            wanted += [tensor.op for tensor in op.inputs if tensor.name not in fed]
            wanted += op.control_inputs
    return sorted(found, key=tf_private.creation_order)


def _must_compile(attrs: Any) -> bool:
    return "_XlaMustCompile" in attrs and attrs["_XlaMustCompile"].b


def constant_of(op: GraphOp) -> Any:
    return tf.make_ndarray(op.attrs["value"])
