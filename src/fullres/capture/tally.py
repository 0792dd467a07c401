"""What happened during a run, as the engine counts it."""

from collections import Counter
from dataclasses import dataclass, field

from .origin import Origin


@dataclass
class Tally:
    tiled: Counter[str] = field(default_factory=Counter)
    # Large ops that ran on whole tensors while memory was short: how often, and the most bytes.
    whole: dict[Origin, tuple[int, int]] = field(default_factory=dict)

    def ran_whole(self, origin: Origin, nbytes: int) -> None:
        calls, largest = self.whole.get(origin, (0, 0))
        self.whole[origin] = calls + 1, max(largest, nbytes)
