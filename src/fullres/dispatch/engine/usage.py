"""Sums up what became of a run's activations, and what set its pace."""

from dataclasses import dataclass
from typing import Literal

from ...runtime.executor import Executor

Bottleneck = Literal["host", "kernels", "bus", "disk"]


@dataclass(frozen=True)
class Usage:
    """Totals over all steps so far. One tensor can count under several strategies."""

    kept_bytes: int  # of activations that were resident when their backward pass began
    swapped_bytes: int  # written to host memory or to disk
    recomputed_bytes: int
    tiled_bytes: int  # of results that were computed in tiles
    bottleneck: Bottleneck
    peak_host_bytes: int
    peak_disk_bytes: int


class UsageMeter:
    """Holds the counts that no other part of the engine keeps."""

    def __init__(self, executor: Executor) -> None:
        self.executor, self.kept_bytes, self.tiled_bytes = executor, 0, 0

    def read(self, replayed_bytes: int) -> Usage:
        pool, backend = self.executor.pool, self.executor.costs.backend
        return Usage(
            kept_bytes=self.kept_bytes,
            swapped_bytes=pool.spilled,
            recomputed_bytes=replayed_bytes + self.executor.timers.recomputed.total(),
            tiled_bytes=self.tiled_bytes,
            bottleneck=self._bottleneck(),
            peak_host_bytes=0
            if backend.backing_store is backend.disk
            else backend.backing_store.size,
            peak_disk_bytes=backend.disk.size,
        )

    def _bottleneck(self) -> Bottleneck:
        """Return the part that was busy for the longest. A GPU's times are the cost model's."""
        costs, timers, pool = self.executor.costs, self.executor.timers, self.executor.pool
        busy: dict[Bottleneck, float] = {"kernels": timers.computing + timers.recomputing}
        if costs.backend.is_asynchronous:
            busy["kernels"], busy["host"] = costs.clock.kernel_seconds, costs.clock.host_seconds
            busy["bus"] = pool.spilled and max(pool.spilled, pool.fetched) / costs.copy_rate
        else:
            busy["host"] = timers.planning
        disk = costs.backend.disk
        busy["disk"] = 2 * disk.written / disk.bytes_per_second  # it is read back as well
        return max(busy, key=lambda part: busy[part])
