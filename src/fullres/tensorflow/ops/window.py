"""The padding that TensorFlow gives a sliding window."""

from collections.abc import Sequence

from .layout import spatial
from .registry import Attrs, expect


def spatial_only(attrs: Attrs, per_axis: Sequence[int]) -> list[int]:
    """Return a window's sizes or steps in space, if it has none along the batch or the channels."""
    found = spatial(attrs, per_axis)
    expect(sum(per_axis) - sum(found) == 2, "its window moves along the batch or the channels")
    return found


def padding_of(
    attrs: Attrs, space: Sequence[int], reach: Sequence[int], stride: Sequence[int]
) -> list[tuple[int, int]]:
    """Return the padding before and after each axis. SAME puts an odd element at the end."""
    if attrs["padding"] == "EXPLICIT":
        flat = attrs["explicit_paddings"]
        ends = spatial(attrs, list(zip(flat[::2], flat[1::2])))
    elif attrs["padding"] == "SAME":
        totals = [max(0, k - 1 - (n - 1) % step) for n, k, step in zip(space, reach, stride)]
        ends = [(total // 2, total - total // 2) for total in totals]
    else:
        ends = [(0, 0)] * len(space)
    fits = all(n and n + sum(pair) >= k for n, pair, k in zip(space, ends, reach))
    expect(fits, "its window is larger than its input")
    return ends
