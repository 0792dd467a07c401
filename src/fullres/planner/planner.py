"""Cuts the pending nodes into pipelines, and returns each as a plan for the runtime."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakSet, ref

from ..ir.box import Grid, Shape, ceil_div, extent
from ..ir.node import Node
from ..ir.traversal import largest_operand, pending, with_siblings
from ..memory.block_array import BlockArray, Borrowed
from ..sizes import KIB
from .cost_model import CostModel
from .fusion import FusionGroup, Step, peak_memory
from .remat import decide
from .schedule import Plan, schedule
from .tiling import TileCandidate, axes_read_whole, choose_tiles, covered

_DEEPEST_FUSION = 40
_MOST_ROOTS = 48
_MOST_ROUTES = 3
_SMALL = 64 * KIB


@dataclass
class Agenda:
    """What one request still has to compute."""

    # The next one is last. They are weak, or they would keep every node alive until the end.
    roots: "list[ref[Node]]"
    targets: set[Node]  # the nodes that must get data
    ends: set[Node]  # those, and the nodes whose costly work is due
    taken: int = 0  # how many roots the latest plan accounts for


class Prerequisites(NamedTuple):
    """These nodes must be stored before the next pipeline can be planned."""

    nodes: list[Node]


class Regrid(NamedTuple):
    """These blocks must be cut finer before the next pipeline can be planned."""

    array: BlockArray
    grid: Grid


class Planner:
    """Runs no kernel and moves no block."""

    def __init__(self, costs: CostModel) -> None:
        self.costs, self.pool = costs, costs.pool
        self._dropped: WeakSet[Node] = WeakSet()  # computed once, and left to be recomputed
        # The nodes that are read across their own tiles, with the extents of the reader's boxes.
        self._cuts: WeakKeyDictionary[Node, Shape] = WeakKeyDictionary()
        self._transposing: WeakSet[Node] = WeakSet()  # those nodes, and their readers

    def agenda(self, targets: Collection[Node], also: Collection[Node]) -> Agenda:
        ends = {*targets, *also}
        roots = [ref(node) for node in pending(ends) if node in ends or self._is_root(node)]
        return Agenda(roots[::-1], set(targets), ends)

    def plan(self, agenda: Agenda, may_regrid: bool) -> Plan | Prerequisites | Regrid:
        """Return the next pipeline of the agenda, or what must happen before it."""
        nodes, agenda.taken = self._gather(agenda.roots, agenda.ends)
        remat = decide(nodes, agenda.targets, self.costs.prices(), self.costs.room_to_keep())
        results: dict[Node, BlockArray] = {}
        groups: list[FusionGroup] = []
        boundaries, lines = self._boundaries(nodes, remat.kept), axes_read_whole(nodes)
        wide = self._wide_tile(nodes, boundaries, remat.kept)
        for node in boundaries:
            group = FusionGroup(node, results)
            if leader := next((g for g in groups if group.is_sibling_of(g)), None):
                group.follow(leader)
            elif first := self._tile(group, wide, lines.get(node, ()), may_regrid):
                return first
            grid = Grid(node.shape, group.grid.parts[: node.rank])
            if node in self._cuts and node in remat.kept and len(grid) == len(group.grid):
                grid = _finer(grid, self._cuts[node], node.nbytes)
            results[node] = BlockArray(self.pool, grid)
            groups.append(group)
        spills = self.pool.away or sum(node.nbytes for node in remat.kept) > self.pool.room
        return schedule(nodes, groups, results, remat, self.costs, wide if spills else 0)

    def note_done(self, plan: Plan, agenda: Agenda) -> None:
        """Strike a plan that has run from the agenda."""
        self._dropped.update(n for n in plan.nodes if n.tile_op and n.tile_op.is_fusion_root)
        del agenda.roots[len(agenda.roots) - agenda.taken :]

    def _wide_tile(self, nodes: list[Node], boundaries: list[Node], kept: set[Node]) -> int:
        """Return the size to which the pipeline's tiles may grow, or 0.

        Large blocks cost later pipelines their room, so most that read or leave any stay as usual.
        """
        tile = self.costs.tile
        stored = [s for node in nodes for s in node.inputs if isinstance(s.data, BlockArray)]
        is_alone = all(node.nbytes <= self.costs.largest_tile for node in (*stored, *kept))
        large = sum(largest_operand(node) > tile for node in boundaries)
        if any(node in self._transposing for node in boundaries):
            return self.costs.transposing_tile(large)
        if any(node.tile_op and node.tile_op.is_pairwise for node in boundaries):
            return self.costs.wide_tile(large, self.costs.buffers() * 3 // 2)
        return self.costs.wide_tile(large, self.pool.room) if is_alone else 0

    def _is_root(self, node: Node) -> bool:
        return bool(node.tile_op and node.tile_op.is_fusion_root) and node not in self._dropped

    def _gather(self, queue: "list[ref[Node]]", ends: set[Node]) -> tuple[list[Node], int]:
        """Return the nodes of the next pipeline, and how many of the roots they account for."""
        nodes: set[Node] = set()
        late: set[Node] = set()  # known only when the pipeline has passed over all its input
        spare, roots, taken, tile = self.costs.buffers(), 0, 0, self.costs.tile
        for root in (entry() for entry in reversed(queue)):
            if root is not None and root.data is None and (root in ends or self._is_root(root)):
                new = pending(with_siblings(root), nodes)
                late.update(v for v in new if not late.isdisjoint(v.inputs))
                waits = any(v in late and v.nbytes > tile for v in new)
                spare -= sum(
                    self.costs.buffered(v) for v in new if v.tile_op and v.tile_op.is_fusion_root
                )
                if nodes and (waits or spare < 0 or roots == _MOST_ROOTS):
                    break
                nodes.update(new)
                roots += bool(root.tile_op and root.tile_op.is_fusion_root)
                if (
                    root.tile_op
                    and root.tile_op.inner
                    and 16 * root.nbytes < largest_operand(root) > tile
                ):
                    late.update([root] if root.nbytes <= tile else [])
            taken += 1
        return sorted(nodes, key=lambda node: node.serial), taken

    def _boundaries(self, nodes: Sequence[Node], kept: set[Node]) -> list[Node]:
        """Return the nodes that get a group. Each of the others is fused into its reader's."""
        users: defaultdict[Node, set[Node]] = defaultdict(set)
        depth: defaultdict[Node, int] = defaultdict(int)
        routes: defaultdict[Node, set[int]] = defaultdict(set)  # chains of views that lead to it
        groups = []
        for node in reversed(nodes):
            tile_op, readers = node.tile_op, users[node]
            assert tile_op is not None
            if node not in kept and not readers:
                continue
            alone = node in kept or tile_op.is_fusion_root or depth[node] > _DEEPEST_FUSION
            # Each route reads another box, and in a stencil their number grows with every step.
            repeated = len(readers) > 1 or len(routes[node]) > _MOST_ROUTES
            if alone or (not tile_op.is_view and (repeated or self._is_invariant(node, readers))):
                groups.append(node)
                readers, depth[node], routes[node] = {node}, 0, {0}
            if tile_op.is_view:
                routes[node] = {hash((route, node.serial)) for route in routes[node]}
            for source in node.inputs:
                routes[source] |= routes[node]
                users[source] |= readers
                depth[source] = max(depth[source], depth[node] + 1)
        return groups[::-1]

    def _is_invariant(self, node: Node, readers: set[Node]) -> bool:
        """Return whether every tile of a reader would compute all of this node again."""
        assert node.tile_op is not None
        size = max(map(largest_operand, readers))
        if size <= self.costs.tile:
            return False
        if node.tile_op.constant:
            return node.nbytes <= self.costs.largest_tile
        return node.nbytes <= min(_SMALL, size // 16)

    def _tile(
        self, group: FusionGroup, wide: int, keep_whole: Collection[int], may_regrid: bool
    ) -> Prerequisites | Regrid | None:
        """Choose the group's grid, or return what must happen before it can have one."""
        cap, target = self.costs.cap_for(wide), max(wide, self.costs.tile_for(group.node))
        chosen = choose_tiles(group, target, cap, keep_whole)
        group.grid = chosen.grid
        if peak_memory(chosen.steps, chosen.sizes) > cap:
            # Fused nodes may pull in different directions: one by rows, one by channels.
            fused = [node for node in group.node.inputs if group.source(node) is None]
            if large := [node for node in fused if node.nbytes > self.costs.tile]:
                return Prerequisites(large)
        return self._align_sources(group, chosen, may_regrid)

    def _align_sources(
        self, group: FusionGroup, chosen: TileCandidate, may_regrid: bool
    ) -> Prerequisites | Regrid | None:
        """Ask for finer blocks where one tile would touch more than can stay resident."""
        resident = self.costs.buffers() // 2
        for step in chosen.steps:
            source = group.source(step.node) if step.arguments is None else None
            if isinstance(source, Borrowed):
                source.expect(step.box)
            touched = covered(group, step) if isinstance(source, BlockArray) else 0
            if isinstance(source, BlockArray) and touched > max(4 * step.nbytes, resident):
                self._transposing.update([group.node, step.node])
                cut = self._widest_read(group, step)
                if step.node.data is None:
                    self._cuts[step.node] = cut
                    return Prerequisites([step.node])
                finer = _finer(source.grid, cut, step.node.nbytes)
                if may_regrid and finer.parts != source.grid.parts:
                    return Regrid(source, finer)
        return None

    def _widest_read(self, group: FusionGroup, read: Step) -> Shape:
        """Return the extents of what the group would read of that node, in its largest tiles."""
        wide = self.costs.transposing_tile(1)
        target = max(wide, self.costs.tile_for(group.node))
        steps = choose_tiles(group, target, self.costs.cap_for(wide)).steps
        return extent(next((step for step in steps if step.node is read.node), read).box)


def _finer(grid: Grid, box: Sequence[int], nbytes: int) -> Grid:
    parts = list(grid.parts)
    for axis, (n, wanted) in enumerate(zip(grid.shape, box)):
        while (
            ceil_div(n, parts[axis]) >= 2 * wanted
            and len(Grid(grid.shape, tuple(parts))) * _SMALL < nbytes
        ):
            parts[axis] = min(n, 2 * parts[axis])
    return Grid(grid.shape, tuple(parts))
