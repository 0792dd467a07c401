"""Notices forward passes whose graphs never see a backward pass.

A forward pass begins when the first trained weight since the last backward pass is used again.
A hook on an early node of its graph tells whether a backward pass gets there, and dies with it.
One dropped graph a step is normal, as in a GAN. Several in a row from one line are not.
"""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from weakref import ref

from torch import Tensor

from ..dispatch.calls.op_info import OpCall
from ..sizes import MIB, format_size
from .source_location import SourceLocation, caller_of, locate_op
from .warn import Notice

_LARGE = 4 * MIB
_IN_A_ROW = 3
_PILE = 8  # This many live graphs are suspect, in a loop whose steps have had one or two.
_MOST_FOLLOWED = 64
_HOPS = 8  # A cast, transposed or normalised weight is this many nodes from its parameter at most.


@dataclass(eq=False)
class _Series:
    """The forward passes of one network, with no backward pass between them."""

    parameter: int
    shape: tuple[int, ...]
    patience: int  # After this many other layers, that weight is taken to be out of use.
    idle: int = 0
    passes: int = 0
    dropped: Counter[SourceLocation] = field(default_factory=Counter)


@dataclass(eq=False)
class _Graph:
    series: _Series
    origin: SourceLocation
    floor: int
    nbytes: int = 0
    used: bool = False
    hook: "ref[_Hook] | None" = None


class _Hook:
    def __init__(self, graph: _Graph) -> None:
        self.graph = graph

    def __call__(self, gradients: Any) -> None:
        self.graph.used = True


class UnusedGraphs:
    def __init__(self) -> None:
        self.passes = 0
        self.current: _Graph | None = None
        self._series: _Series | None = None
        self._followed: list[_Graph] = []
        self._steps = self._most_per_step = 0
        self._told: set[SourceLocation] = set()

    def follow(self, graph: _Graph, call: OpCall, alive: int) -> None:
        """See a large op of the current forward pass, at which `alive` bytes of tensors exist."""
        graph.nbytes = max(graph.nbytes, alive - graph.floor)
        if graph.hook is not None:
            return
        inner = [tensor for tensor in call.tensors if not tensor.is_leaf]
        with suppress(RuntimeError):  # Autograd refuses to give some views a `grad_fn`.
            if inner and (node := max(inner, key=Tensor.numel).grad_fn) is not None:
                node.register_prehook(hook := _Hook(graph))
                graph.hook = ref(hook)
                self._followed.append(graph)
                if len(self._followed) > _MOST_FOLLOWED:
                    del self._followed[0]

    def see_layer(self, op: str, weight: Tensor, alive: int, limit: int) -> Notice | None:
        series = self._series
        if series is not None:
            series.idle += 1
            if weight.shape != series.shape and series.idle < series.patience:
                return None
        if (parameter := _parameter_behind(weight)) is None:
            return None
        if series is None or parameter != series.parameter:
            if series is not None and series.idle < series.patience:
                return None
            patience = 256 if series is None else min(2 * series.patience, 16384)
            series = self._series = _Series(parameter, weight.shape, patience)
        series.idle, series.passes, self.passes = 0, series.passes + 1, self.passes + 1
        self.current = _Graph(series, caller_of(op) or locate_op(op), alive)
        notice = self.review()
        if series.passes > _PILE and self._steps > 1 and self._most_per_step <= 2:
            notice = notice or self._review_alive(_PILE, limit)
        return notice

    def begin_backward(self) -> Notice | None:
        if self._series is not None:
            self._steps += 1
            self._most_per_step = max(self._most_per_step, self._series.passes)
        self._series = self.current = None
        return self.review()

    def leave(self) -> None:
        """Forget which network is running, since the next budget may run another."""
        if self._series is not None:
            self._series.idle = self._series.patience
        self.current = None

    def review(self, final: bool = False) -> Notice | None:
        """Return a warning if one is due. If `final`, live graphs will stay unused too."""
        notice, followed = None, []
        for graph in self._followed:
            if graph.used:
                continue
            if graph.hook is not None and graph.hook() is not None:
                followed.append(graph)
            elif graph.nbytes >= _LARGE:
                graph.series.dropped[graph.origin] += 1
                if (count := graph.series.dropped[graph.origin]) >= _IN_A_ROW:
                    notice = notice or self._tell(graph, count)
        self._followed = followed
        return notice or (self._review_alive(_IN_A_ROW, 0) if final else None)

    def _review_alive(self, least: int, above: int) -> Notice | None:
        large = [g for g in self._followed if g.series is self._series and g.nbytes >= _LARGE]
        for origin in {graph.origin for graph in large} - self._told:
            graphs = [graph for graph in large if graph.origin == origin]
            count = len(graphs) + graphs[0].series.dropped[origin]
            if count >= least and sum(graph.nbytes for graph in graphs) > above:
                return self._tell(graphs[0], count)
        return None

    def _tell(self, graph: _Graph, count: int) -> Notice | None:
        if graph.origin in self._told:
            return None
        self._told.add(graph.origin)
        return Notice(
            "unused graphs",
            graph.origin,
            f"{count} forward passes in a row at {graph.origin.place} built autograd graphs of "
            f"about {format_size(graph.nbytes)} each, and no backward pass used them. If this is "
            "validation or inference, put it under `with torch.no_grad():`. `model.eval()` alone "
            "does not stop the recording.",
        )


def _parameter_behind(weight: Tensor) -> int | None:
    if not weight.requires_grad:
        return None
    if weight.is_leaf:
        return id(weight)
    node: Any = weight.grad_fn
    for _ in range(_HOPS):
        node = next((earlier for earlier, _ in node.next_functions if earlier is not None), None)
        if node is None:
            break
        if hasattr(node, "variable"):
            return id(node.variable)
    return None
