"""Decides from a failure's figures which memory ran out, and why."""

from dataclasses import replace

from .failure import Cause, Diagnosis, Failure, Kind


def diagnose(failure: Failure) -> Diagnosis:
    usual: Diagnosis = failure.kind.value
    cause = _device_cause(failure) if failure.kind is Kind.DEVICE_FULL else usual.cause
    return replace(usual, cause=cause, certain=usual.certain and not failure.guessed)


def cap_binds(failure: Failure) -> bool:
    """Tells whether the GPU had room, and only a limit on the process refused it."""
    if failure.cap is None or failure.free is None or failure.requested is None:
        return False
    return failure.free > failure.requested


def _device_cause(failure: Failure) -> Cause:
    capacity, requested = failure.capacity, failure.requested or 0
    if not capacity:
        return "unknown"
    # TensorFlow's pool is taken up front, so more of it lies idle in a healthy run.
    notable = 0.1 * capacity if failure.framework == "pytorch" else 0.2 * (failure.cap or capacity)
    if failure.requested is not None and (failure.idle or 0) > max(requested, notable):
        return "fragmentation"
    if cap_binds(failure):
        return "step_too_large"
    if failure.outside is None:
        # With no figure for free memory, the most that can be outside is what is not inside.
        inside = (failure.held or 0) + (failure.idle or 0)
        fills_card = inside > 0.8 * capacity or inside + requested > capacity
        return "step_too_large" if fills_card else "unknown"
    if failure.outside > 0.5 * capacity:
        return "other_process"
    return "unknown" if failure.outside >= 0.2 * capacity else "step_too_large"
