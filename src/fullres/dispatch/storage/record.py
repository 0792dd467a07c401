"""What fullres knows about one of the user's storages, and the states that it passes through."""

from enum import Enum, auto
from weakref import WeakValueDictionary, ref

import torch
from torch import Tensor, UntypedStorage

from ...ir.node import Node
from ...ops.primitives.strided_view import View
from ..pytorch import torch_private


class State(Enum):
    """Where a storage's values are. In the last four states it is virtual: it has no memory."""

    RESIDENT = auto()  # in its own memory, which fullres may take away
    ESCAPED = auto()  # in its own memory for good, because other code knows the address
    MAPPED = auto()  # in a mapped file for good
    LAZY = auto()  # in a node, which has blocks or is computed in tiles
    SWAPPED = auto()  # in the backing store, in one piece
    DROPPED = auto()  # nowhere, until the ops that made them have run again
    QUEUED = auto()  # nowhere, until the optimiser's call that makes them has had its turn


_NO_VIEW = View((), ())
_VIRTUAL = State.LAZY, State.SWAPPED, State.DROPPED, State.QUEUED
_TRANSITIONS = {
    State.RESIDENT: (State.ESCAPED, *_VIRTUAL),
    State.ESCAPED: (),
    State.MAPPED: (),
    State.LAZY: (State.LAZY, State.RESIDENT, State.MAPPED),
    State.SWAPPED: (State.RESIDENT, State.LAZY),
    State.DROPPED: (State.RESIDENT, State.LAZY),
    State.QUEUED: (State.RESIDENT, State.LAZY),
}


class StorageRecord:
    """The record refers to its storage weakly, so the storage lives as long as in plain PyTorch."""

    __slots__ = (
        "activation", "borrows", "busy", "counted", "dtype", "graph_task_id", "held", "is_exposed",
        "is_lasting", "is_virtual", "is_weight", "key", "nbytes", "node", "position", "state",
        "stays", "storage", "used", "view",
    )  # fmt: skip

    def __init__(self, key: int, storage: "ref[UntypedStorage]", activation: bool) -> None:
        self.key, self.storage, self.activation = key, storage, activation
        self.state, self.is_virtual = State.RESIDENT, False  # only `move_to` changes these
        self.node: Node | None = None  # in the lazy state only
        self.nbytes = 0
        self.view, self.dtype = _NO_VIEW, torch.uint8  # of a tensor that covers the storage
        self.used = self.position = 0  # its last use, by the pool's clock and in bytes computed
        self.busy = 0  # how many running ops need it to stay
        # The nodes that read its memory in place, and get a copy before that changes.
        self.borrows: WeakValueDictionary[object, Node] | None = None
        self.held: UntypedStorage | None = None  # while a dropped storage depends on it
        self.graph_task_id = torch_private.backward_pass()
        self.counted = False  # whether its memory is charged to the budget
        # It was made out of the budget's sight, so a thread or a pointer may write to it unseen.
        self.is_exposed = False
        self.stays = False  # at its address, in case a pointer from before the budget is on it
        self.is_weight = False  # whether it has been seen as a `Parameter`
        self.is_lasting = False  # whether it is streamed, as a weight or an optimiser's buffer

    def move_to(self, state: State, node: Node | None = None) -> None:
        """Change the state. A lazy storage takes the node that holds its values from now on."""
        assert state in _TRANSITIONS[self.state], (self.state, state)
        assert (node is not None) == (state is State.LAZY)
        if self.node is not None:
            self.node.holders -= 1
        if node is not None:
            node.holders += 1
        self.state, self.is_virtual, self.node = state, state in _VIRTUAL, node

    @property
    def is_escaped(self) -> bool:
        return self.state in (State.ESCAPED, State.MAPPED)

    def escape(self) -> None:
        """Note that code which fullres cannot see has the address of this resident storage."""
        if not self.is_escaped:
            self.move_to(State.ESCAPED)

    def tensor(self) -> Tensor:
        """Return a tensor that covers all of a resident storage."""
        storage = self.storage()
        assert storage is not None
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        return tensor.set_(storage, 0, self.view.shape, self.view.strides)
