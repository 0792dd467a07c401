"""Copies what a session's call runs, with placeholders in place of the ops that fetch its batch.

The batch has been fetched already, to see its size. Feeding it to the original graph will not do:
TensorFlow's optimiser can add a control edge to the op that is fed, which then fetches another.
"""

from collections.abc import Sequence
from typing import Any

from ..core import tf_private
from ..core.attributes import REFERENCE, is_handle
from ..core.tf_private import tf
from .graph import needed_ops

SCOPE = "fullres_part"  # This begins the name of each op that is added to a program's graph.


class FedCopy:
    """`feeds`, `fetches` and `targets` are the copy's names for those of the original."""

    def __init__(
        self, graph: Any, feeds: Sequence[str], fetches: Sequence[str], targets: Sequence[str]
    ) -> None:
        definition, scope = empty_like(graph), new_scope(graph)
        fed, handles = {name: f"{SCOPE}_feed_{i}" for i, name in enumerate(feeds)}, dict[str, Any]()
        for name, copy in fed.items():
            dtype = graph.get_tensor_by_name(name).dtype.base_dtype.as_datatype_enum
            holder = definition.node.add(name=copy, op="Placeholder")
            holder.attr["dtype"].type = dtype
            holder.attr["shape"].shape.CopyFrom(graph.get_tensor_by_name(name).shape.as_proto())
        ops = needed_ops(graph, feeds, fetches, targets)
        names = {op.name for op in ops}
        for op in ops:
            node = definition.node.add()
            node.CopyFrom(op.node_def)
            node.attr.pop("_class", None)
            node.input[:] = [
                *[fed.get(tensor.name, tensor.name) for tensor in op.inputs],
                *[f"^{control.name}" for control in op.control_inputs if control.name in names],
            ]
            if not op.inputs:
                handles |= {t.name: t for t in op.outputs if is_handle(t.dtype.as_datatype_enum)}
        tf_private.extend_graph(graph, definition, handles, scope)
        self.feeds = [f"{scope}/{copy}:0" for copy in fed.values()]
        self.targets = [f"{scope}/{name}" for name in targets if name in names]
        self.fetches = [
            f"{scope}/{fed[name]}:0"
            if name in fed
            else name
            if name in handles
            else f"{scope}/{name}"
            for name in fetches
        ]


def empty_like(graph: Any) -> Any:
    definition = tf.compat.v1.GraphDef()
    definition.versions.CopyFrom(graph.graph_def_versions)
    return definition


def new_scope(graph: Any) -> str:
    return f"{SCOPE}_{graph.version}"


def add_stand_in(definition: Any, name: str, dtype: int) -> None:
    """Add an op whose result the import will replace by a handle of this type."""
    node = definition.node.add(name=name, op="VariableV2" if dtype > REFERENCE else "Placeholder")
    node.attr["dtype"].type = dtype % REFERENCE
    node.attr["shape"].shape.unknown_rank = True
