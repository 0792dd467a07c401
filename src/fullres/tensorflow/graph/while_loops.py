"""Folds each loop of TensorFlow 1 into one op with a body, so that the graph has no cycle.

    Enter ─► Merge ─► Switch ─► ... ─► NextIteration ─┐
               ▲        └─► Exit                      │
               └──────────────────────────────────────┘

The body's arguments are the merged values and then what every iteration reads. Its results are the
inputs of the `NextIteration` ops and then those of the `Exit` ops.
"""

from collections import defaultdict

from ..core.op_types import ENTERS, EXITS, FRAME, NEXT_ITERATIONS, Role
from .graph import GraphOp, Output, Subgraph, predecessors


def fold_frames(graph: Subgraph) -> None:
    """Replace the outermost loops. Those inside them are left in their bodies."""
    if not any(op.type in ENTERS for op in graph.ops):
        return
    # The frames that an op's outputs are in, from the outermost on.
    frames: dict[GraphOp, tuple[bytes, ...]] = {}
    members = defaultdict[bytes, list[GraphOp]](list)
    for op in in_order(graph.ops):
        around = max([frames.get(source, ()) for source in predecessors(op)], key=len, default=())
        inside = (*around, op.attrs["frame_name"]) if op.type in ENTERS else around
        frames[op] = inside[:-1] if op.type in EXITS else inside
        if inside:
            members[inside[0]].append(op)
    folded: dict[GraphOp, list[GraphOp]] = {}
    for ops in members.values():
        exits = [op for op in ops if op.type in EXITS and not frames[op]]
        enters = [op for op in ops if op.type in ENTERS and len(frames[op]) == 1]
        folded.update({op: [] for op in ops})
        folded[ops[0]] = [_fold(ops, enters, exits), *exits]
    graph.ops = [each for op in graph.ops for each in folded.get(op, [op])]


def in_order(ops: list[GraphOp]) -> list[GraphOp]:
    """Return the ops after those that they depend on, and otherwise in the order that they have."""
    ordered, unseen = [], set(ops)
    for first in ops:
        stack = [(first, False)]
        while stack:
            op, is_ready = stack.pop()
            if is_ready:
                ordered.append(op)
            elif op in unseen:
                unseen.remove(op)
                sources = [each for each in predecessors(op) if each.type not in NEXT_ITERATIONS]
                stack += [(op, True), *[(each, False) for each in reversed(sources)]]
    return ordered


def _fold(ops: list[GraphOp], enters: list[GraphOp], exits: list[GraphOp]) -> GraphOp:
    merges = [op for op in ops if op.role is Role.MERGE and op.inputs[0].op in enters]
    first = [merge.inputs[0].op for merge in merges]
    constants = [op for op in enters if op not in first]
    loop = GraphOp(
        f"{enters[0].name}/frame", FRAME, Role.FUNCTIONAL, [op.types[0] for op in exits],
        inputs=[op.inputs[0] for op in (*first, *constants)],
        controls=[control for op in enters for control in op.controls],
        attrs={"variables": len(merges)},
    )  # fmt: skip
    following = [merge.inputs[1].op for merge in merges]
    results = [*[Output(op, 0) for op in following], *[op.inputs[0] for op in exits]]
    for op in following:
        op.type = "Identity"
    for op in (*merges, *constants):
        op.type, op.role, op.inputs, op.controls = "Placeholder", Role.ARGUMENT, [], []
    for i, op in enumerate(exits):
        op.type, op.inputs, op.controls = "Identity", [Output(loop, i)], []
    outside = {*merges, *enters, *exits}
    loop.bodies = [Subgraph([*merges, *constants], [o for o in ops if o not in outside], results)]
    return loop
