"""Prices a step that runs in tiles, from a few totals. Needs no torch."""

from ..devices.typical import Rates

EXPOSED = 0.3  # the share of a copy's time that no kernel hides, in a GPU's step that runs in tiles
POINTWISE_PASSES = 2.5  # over memory, for each byte that a norm or an activation computes again
_READINGS = 3  # of a tiled activation: by the next layer, and by two passes of backward


def tiled_seconds(
    peak: int, stored: int, plain: float, capacity: int, rates: Rates, is_asynchronous: bool
) -> float:
    """Return the time of a step that takes `plain` seconds with memory for its `peak`.

    Of that peak, no cheap op could compute `stored` bytes again.
    """
    kept = min(stored, capacity // 2)  # the other half goes to the tiles under way
    extra = _READINGS * (stored - kept) / rates.copy_rate
    if is_asynchronous:  # on a CPU, tiles are computed again within the cache
        kernels = _READINGS * (peak - stored) * POINTWISE_PASSES / rates.memory
        extra = max(kernels + EXPOSED * extra, extra - plain)
    return plain + extra
