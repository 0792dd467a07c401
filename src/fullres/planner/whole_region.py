"""Plans a region that fits as one tile, in which every op runs once and nothing is a block."""

from typing import Any

from torch import Tensor

from ..ir.box import Box, Grid, relative, whole
from ..ir.node import Node, TileOp
from ..ir.tiles import crop
from ..ir.traversal import pending
from ..memory.block_array import BlockArray
from ..ops.primitives.region import holds, in_domain, required
from .cost_model import CostModel
from .fusion import FusionGroup, Step
from .remat import RematPlan
from .schedule import Plan, schedule


def plan_as_one_tile(node: Node, costs: CostModel, most: int) -> Plan | None:
    """Return the plan for a pending node, or None if its tile would take more than `most` bytes."""
    group, nodes = _AllFused(node, {}), pending([node])
    if group.program(group.steps(whole(group.domain))).peak > most:
        return None
    results = {node: BlockArray(costs.pool, Grid(node.shape, (1,) * node.rank))}
    stored = {source for reader in nodes for source in reader.inputs if source.data is not None}
    return schedule(nodes, [group], results, RematPlan({node}, stored), costs)


class _AllFused(FusionGroup):
    """Also fuses the costly nodes. One that has several readers is computed once, for all."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._steps: dict[Box, list[Step]] = {}

    def steps(self, box: Box) -> list[Step]:
        if box not in self._steps:
            self._steps[box] = self._in_order(required({self.node: box}))
        return self._steps[box]

    def _in_order(self, boxes: dict[Node, list[Box]]) -> list[Step]:
        steps: list[Step] = []
        places: dict[tuple[Node, Box], int] = {}

        def argument(source: Node, needed: Box) -> int:
            if source.data is not None:
                steps.append(Step(source, needed, None))
                return len(steps) - 1
            held = next(each for each in boxes[source] if holds(each, needed))
            if held == needed:
                return places[source, held]
            view = Node(source.shape, source.dtype, _Crop(relative(needed, held)))
            steps.append(Step(view, needed, [places[source, held]]))
            return len(steps) - 1

        for node in pending([self.node]):
            assert node.tile_op is not None
            for own in boxes.get(node, ()):
                needs = zip(node.inputs, node.tile_op.needs(in_domain(node, own)))
                arguments = [None if box is None else argument(n, box) for n, box in needs]
                places[node, own] = len(steps)
                steps.append(Step(node, in_domain(node, own), arguments))
        return steps


class _Crop(TileOp):
    is_view = True

    def __init__(self, inside: Box) -> None:
        self.inside = inside

    def compute(self, box: Box, *tiles: Tensor) -> Tensor:
        return crop(tiles[0], self.inside)
