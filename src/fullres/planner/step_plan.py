"""Divides the bytes that a step misses among the remedies, and prices them. Needs no torch.

The engine asks this about the step that has just run, and `estimate` about one that has not.
"""

from typing import NamedTuple

from ..devices.typical import Rates

EXPOSED = 0.3  # the share of a copy's time that no kernel hides, in a GPU's step that runs in tiles
POINTWISE_PASSES = 2.5  # over memory, for each byte that a norm or an activation computes again
_MOST_WHOLE = 0.3  # of the capacity: up to this size of tensor, a typical step needs no tiles
_READINGS = 3  # of a tiled activation: by the next layer, and by two passes of backward


class StepCost(NamedTuple):
    """What plain PyTorch needs for one step."""

    peak: int  # bytes
    stored: int  # those of them that no cheap op could compute again
    largest: int  # the bytes of one tensor
    forward_seconds: float
    seconds: float


class StepPlan(NamedTuple):
    kept: int
    swapped: int
    recomputed: int
    is_tiled: bool
    seconds: float


def plan_step(step: StepCost, capacity: int, rates: Rates, is_asynchronous: bool) -> StepPlan:
    """Return the cheapest way for the step to hold no more than `capacity` bytes."""
    missing, cheap = step.peak - capacity, step.peak - step.stored
    if missing <= 0:
        return StepPlan(step.peak, 0, 0, False, step.seconds)
    if is_asynchronous and step.largest <= _MOST_WHOLE * capacity:
        # What the bus carries during the forward pass is free. Of the rest, the cheap goes first.
        swapped = min(missing, int(step.forward_seconds * rates.bus))
        recomputed = missing - swapped
        extra = min(recomputed, cheap) * POINTWISE_PASSES / rates.memory
        if (dear := recomputed - cheap) > 0:
            extra += min(step.forward_seconds * dear / step.stored, dear / rates.bus)
        return StepPlan(capacity, swapped, recomputed, False, step.seconds + extra)
    kept = min(step.stored, capacity // 2)  # the other half goes to the tiles under way
    extra = _READINGS * (step.stored - kept) / rates.bus
    if is_asynchronous:  # on a CPU, tiles are computed again within the cache
        kernels = _READINGS * cheap * POINTWISE_PASSES / rates.memory
        extra = max(kernels + EXPOSED * extra, extra - step.seconds)
    return StepPlan(kept, step.stored - kept, cheap, True, step.seconds + extra)
