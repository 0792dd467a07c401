"""What the runtime must know about op types, beyond TensorFlow's own definitions of them."""

import re
from enum import Enum, auto
from functools import cache


class Role(Enum):
    """How the interpreter runs an op."""

    ARGUMENT = auto()  # It is fed, or passed to its function.
    CONSTANT = auto()
    KERNEL = auto()  # It has no state, and runs in ATen or in TensorFlow.
    STATEFUL = auto()
    SHAPE = auto()  # It reads nothing but the shapes of its inputs.
    FORWARD = auto()  # Its outputs are its inputs.
    SWITCH = auto()
    MERGE = auto()
    CONTAINER = auto()  # It works on a list, an array, a stack or an optional.
    FUNCTIONAL = auto()  # It is a branch or a loop, with graphs of its own.


CALLS = {"PartitionedCall", "StatefulPartitionedCall"}
ENTERS, EXITS = {"Enter", "RefEnter"}, {"Exit", "RefExit"}
NEXT_ITERATIONS = {"NextIteration", "RefNextIteration"}
BRANCHES = {"If", "StatelessIf", "Case", "StatelessCase"}
WHILES = {"While", "StatelessWhile"}
FRAME = "Frame"  # stands for all the ops of one loop of TensorFlow 1
DATASET_LOOP = "DatasetLoop"  # stands for a reduction of a data set, and the scan before it
READ = "ReadReference"  # stands for the read of a variable of TensorFlow 1
NEUTRALS = {"Mul": 1, "Add": 0, "AddV2": 0}  # With this operand, the result is the other one.
VARIABLES = {"Variable", "VariableV2", "VarHandleOp"}
_FORWARDS = {
    "Identity", "IdentityN", "RefIdentity", "StopGradient", "PreventGradient", "Snapshot", "NoOp",
    "PlaceholderWithDefault", "LoopCond", "ControlTrigger", "DebugGradientIdentity",
    *ENTERS, *EXITS, *NEXT_ITERATIONS,
}  # fmt: skip
_ROLES = {
    "Const": Role.CONSTANT,
    **dict.fromkeys(("Shape", "ShapeN", "Size", "Rank"), Role.SHAPE),
    **dict.fromkeys(_FORWARDS, Role.FORWARD),
    **dict.fromkeys(("Switch", "RefSwitch"), Role.SWITCH),
    **dict.fromkeys(("Merge", "RefMerge"), Role.MERGE),
    **dict.fromkeys((*BRANCHES, *WHILES, FRAME), Role.FUNCTIONAL),
}
# These are only marked as stateful so that they are never pruned.
_CHECKS = {"Assert", "CheckNumerics", "CheckNumericsV2"}


def _matching(pattern: str):  # type: ignore[no-untyped-def]
    search = re.compile(pattern).search
    return cache(lambda op_type: search(op_type) is not None)


_is_container = _matching(r"TensorList|^TensorArray.*(V3|WithShape)$|^Stack.*V2$|^Optional")
# A layer is an op that makes a graph a network.
is_layer = _matching(r"^(Depthwise)?Conv\d|^(Batch)?MatMul|^Einsum|^(Max|Avg)Pool|^FusedBatchNorm")
is_convolution = _matching(r"^(Depthwise)?Conv\d")
# These go to a GPU at any size, since TensorFlow's CPU kernels lack some of their layouts.
is_spatial = _matching(r"^(Depthwise)?Conv\d|^(Max|Avg)Pool|^FusedBatchNorm")
# On a GPU these accept an index out of range, which TensorFlow's kernels for a CPU reject.
is_indexing = _matching(
    r"^(Resource)?Gather|^SparseSoftmaxCross|^ScatterNd$|^TensorScatter(Add|Update)|^UnsortedSegment[SPM]"
)
is_gradient = _matching(r"Grad(V\d)?$|BackpropFilter")
is_write = _matching(
    r"^Assign|^(Resource)?(Sparse)?Apply|^ResourceScatter|StridedSliceAssign$|CountUpTo$"
    r"|^Scatter(Nd)?(Add|Sub|Mul|Div|Min|Max|Update)$"
)
is_input = _matching(r"^QueueDequeue|^IteratorGetNext(Sync)?$")  # It delivers the next batch.
may_block = _matching(r"^Queue(De|En)queue|^IteratorGetNext|PyFunc|Unstage|Barrier")
is_random = _matching(r"Random|^Multinomial|TruncatedNormal|CandidateSampler|^SampleDistorted")
# The result of these can be much larger than any input, for another reason than broadcasting.
may_grow = _matching(
    r"^(Depthwise)?Conv\d|MatMul|^Einsum|^Resize|^CropAndResize|^Gather|^Extract\w+Patches"
    r"|^OneHot|^Tile$|^ScatterNd$|^UnsortedSegment|AvgPool(3D)?Grad|^StridedSliceGrad|Pad(V2)?$"
)
# These keep an element of a loop for later.
is_accumulating = _matching(r"^TensorList(PushBack|SetItem)$|^StackPushV2|^TensorArrayWriteV3")


def role_of(op_type: str, is_stateful: bool) -> Role:
    if op_type in _ROLES:
        return _ROLES[op_type]
    if _is_container(op_type):
        return Role.CONTAINER
    return Role.STATEFUL if is_stateful and op_type not in _CHECKS else Role.KERNEL
