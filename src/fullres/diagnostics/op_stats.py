"""Counts the ops that were tiled and those that ran untiled, by their line."""

from collections import Counter
from dataclasses import dataclass, field

from ..dispatch.execute.lazy import Built
from .source_location import SourceLocation


@dataclass
class OpStats:
    """Each table holds an op's calls, and the most bytes that it read or wrote as one array."""

    tiled: dict[SourceLocation, tuple[int, int]] = field(default_factory=dict)
    untiled: dict[SourceLocation, tuple[int, int]] = field(default_factory=dict)

    def ran_tiled(self, built: Built) -> None:
        stack = [node for node, _ in built.results if node] + [new for _, new in built.writes]
        seen = set(stack)
        while stack:  # An op may be several nodes. Its inputs are the first that are not its own.
            if (node := stack.pop()).origin is built.origin:
                stack += [source for source in node.inputs if source not in seen]
                seen.update(node.inputs)
        _count(self.tiled, built.origin, max((node.nbytes for node in seen), default=0))

    def ran_untiled(self, origin: SourceLocation, nbytes: int) -> None:
        _count(self.untiled, origin, nbytes)

    def tiled_by_op(self) -> dict[str, int]:
        calls: Counter[str] = Counter()
        for origin, (count, _) in list(self.tiled.items()):
            calls[origin.op] += count
        return dict(calls.most_common())


def _count(
    table: dict[SourceLocation, tuple[int, int]], origin: SourceLocation, nbytes: int
) -> None:
    calls, largest = table.get(origin, (0, 0))
    table[origin] = calls + 1, max(largest, nbytes)
