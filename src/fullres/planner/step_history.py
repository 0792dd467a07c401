"""Remembers the course of the last step's memory, and predicts that of the next."""

from itertools import accumulate
from math import inf

from ..devices.tuning import TUNING

_LONGEST = 1 << 16  # ops, after which a forward pass is taken to have no backward pass
_MOST_IF_CROWDED = 1 / 32  # of the capacity, for a tensor where the autotuner wants more tiles


class StepHistory:
    """Predicts a step's memory from the step before, scaled to the size of the new input.

    Nothing is keyed on shapes. If the forward pass has so far made 1.2 times the bytes that the
    last one had made after as many ops, its peak is taken to grow by 1.2 times too. A wrong
    prediction costs time only: the engine still evicts whatever does not fit.
    """

    def __init__(self) -> None:
        self.peak: int | None = None  # expected of this step, and None in the first
        self.tiles_more = False
        self.prefers_tiles = False  # in this step, although untiled ops would fit
        self._made: list[int] = []  # the running total of bytes, after each op of the forward pass
        self._alive: list[int] = []  # at each op of the backward pass
        self._start = self._most = 0
        self._scale = 1.0
        self._last_made: list[int] = []
        self._last_rises: list[int] = []
        self._last_growth = self._least = 0
        self._working_sets: list[tuple[int, int]] = []  # per op, with its largest tensor
        self._share_beside_tiles = 1 / 5  # a guess, until a step has shown what crowds it
        self._widest = 0  # the most bytes that one op of this backward pass has read and written
        self._all_whole_in = inf  # the capacity in which the last step needed no tiles

    @property
    def made(self) -> int:
        """The bytes that this step's forward pass has made so far."""
        return self._made[-1] if self._made else 0

    def needs_tiles(self, capacity: int) -> bool:
        return self.prefers_tiles or self._scale * self._all_whole_in > capacity

    def largest_untiled(self, capacity: int) -> int:
        """Return the size of the largest tensor that ops should take whole."""
        if not self.needs_tiles(capacity):
            return int(capacity * TUNING.untiled_tensor_share)
        most = _MOST_IF_CROWDED if self.tiles_more else TUNING.beside_tiles_share
        return int(capacity * min(most, self._share_beside_tiles))

    def add_forward(self, nbytes: int, alive: int) -> int | None:
        """Note an op that makes `nbytes` beside `alive` bytes, and return the expected peak."""
        made, last = self._made, self._last_made
        if len(made) == _LONGEST:
            made.clear()
        if not made:
            self._start, self._most = alive, 0
        made.append(total := nbytes + (made[-1] if made else 1))
        if alive + nbytes > self._most:
            self._most = alive + nbytes
        if last:
            self._scale = total / (last[len(made) - 1] if len(made) < len(last) else last[-1])
            self.peak = max(self._most, self._start + int(self._scale * self._last_growth))
        return self.peak

    def add_backward(self, alive: int, largest: int, total: int) -> int | None:
        """Note an op of the backward pass, and return how far memory will rise after it.

        Its tensors take `total` bytes, and the largest of them `largest`.
        """
        place, self._widest = len(self._alive), max(self._widest, total)
        self._least = min(self._least, alive) if place else alive
        # The temporaries that have piled up, and room for an op and for transfers beside them.
        self._working_sets.append((largest, alive - self._least + 3 * largest))
        self._alive.append(alive)
        return int(self._scale * self._last_rises[place]) if place < len(self._last_rises) else None

    def end_step(self, capacity: int) -> int:
        """Return the step's peak, and keep its course for the next one."""
        largest = max([n for n, _ in self._working_sets], default=0)
        peak = max([self._most, *self._alive])
        if self._made:
            backwards = self._alive[::-1]
            highs = accumulate(backwards, max)
            self._last_rises = [high - alive for high, alive in zip(highs, backwards)][::-1]
            self._last_made, self._last_growth = self._made, peak - self._start
            # Untiled tensors beat tiles only while all that the next few ops use stays resident.
            crowding = [n for n, held in self._working_sets if min(8 * n, held) > capacity > 0]
            self._share_beside_tiles = min([0.9 * n / capacity for n in crowding], default=inf)
            self._all_whole_in = max(
                largest / TUNING.untiled_tensor_share, self._widest / TUNING.untiled_op_share
            )
            self._scale = 1.0
        self.forget_step()
        return peak

    def forget_step(self) -> None:
        """Begin anew, without learning from a step of which only a part was seen."""
        self._made, self._alive, self._working_sets, self._widest = [], [], [], 0
