"""Makes the reads of TensorFlow 1's reference variables explicit.

An op may take such a variable directly, or through its snapshot, an `Identity` that shares its
memory. Either way it sees the values of the moment at which it runs.
"""

from itertools import chain

from ..core import op_types, tf_private
from ..core.attributes import REFERENCE, types_of
from ..core.op_types import READ, Role
from .graph import GraphOp, Output, Subgraph, predecessors
from .while_loops import in_order


def add_reads(graph: Subgraph) -> None:
    """Add a read wherever a reference becomes a value, or a snapshot is used after a write."""
    bits: dict[Output, int] = {}  # one for each variable that is written
    written: dict[GraphOp, int] = {}  # the variables that have changed by the time an op ends
    reads: dict[GraphOp, list[GraphOp]] = {}
    for op in in_order(graph.ops):
        changed = 0
        for source in predecessors(op):
            changed |= written.get(source, 0)
        for i, output in enumerate(op.inputs if op.in_session else ()):
            variable = _variable_behind(output)
            is_stale = changed & ~written.get(output.op, 0) & bits.get(variable, 0)
            if _type_of(output) > REFERENCE and _takes_a_value(op, i):
                variable = output
            elif not is_stale or _type_of(output) > REFERENCE or op.role is Role.MERGE:
                continue
            dtype = _type_of(variable) - REFERENCE
            read = GraphOp(f"{op.name}/read_{i}", READ, Role.STATEFUL, [dtype], [variable])
            read.controls = predecessors(op) if is_stale else list(op.controls)
            op.inputs[i], written[read] = Output(read, 0), changed
            reads.setdefault(op, []).append(read)
        if op_types.is_write(op.type):
            for output in [output for output in op.inputs if _type_of(output) > REFERENCE]:
                changed |= bits.setdefault(_variable_behind(output), 1 << len(bits))
        written[op] = changed
    graph.ops = [each for op in graph.ops for each in (*reads.get(op, ()), op)]


def _variable_behind(output: Output) -> Output:
    """Follow a tensor back through the ops that pass its memory on."""
    while True:
        op = output.op
        is_passed = op.type in ("Identity", "RefIdentity", "RefSwitch", READ)
        if not is_passed and not (op_types.is_write(op.type) and _type_of(output) > REFERENCE):
            return output
        output = op.inputs[0]


def _type_of(output: Output) -> int:
    return output.op.types[output.position]


def _takes_a_value(op: GraphOp, position: int) -> bool:
    types = chain(*types_of(tf_private.op_def(op.type).input_arg, op.attrs))
    return list(types)[position] < REFERENCE
