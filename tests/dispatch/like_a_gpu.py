"""A CPU that swaps and recomputes whole tensors as a GPU does, under streams that are late."""

import gc
from contextlib import contextmanager

import pytest
from harness import engine
from memory.late_streams import LateStreams, make_late

import fullres
from fullres.devices.cpu import CpuBackend
from fullres.memory.tiers.host import Host
from fullres.sizes import KIB, MIB

SHAPE = 2, 4, 40, 52  # 130 KiB in float64
LINKS = {"swap": 1e13, "both": 1e9, "recompute": 1e5}  # bytes per second


@pytest.fixture
def offloading(monkeypatch):
    """Return a budget with room for `room` bytes of tensors, on a CPU that plans as a GPU does."""
    on_cpu = CpuBackend.open

    @contextmanager
    def budget(link, room=1200 * KIB):
        streams = LateStreams()
        streams.rates = lambda: (LINKS[link], 1e15)

        def like_a_gpu(*args):
            backend = on_cpu(*args)
            backend.is_asynchronous = backend.probe.is_capped = True
            probe = backend.probe
            probe.used = probe.trim = probe.peak = lambda: 0  # so that only tensors count
            backend.backing_store = make_late(Host(streams, backend.disk, 16 * MIB, 1 << 30))
            backend.flops_per_second = lambda dtype: 1e10
            backend.bytes_per_second = lambda: 1e10
            backend.launch_seconds = lambda: 1e-12
            backend.continue_from = lambda earlier: setattr(
                backend, "backing_store", earlier.backing_store
            )
            backend.tile_size = lambda limit: 64 * KIB
            return backend

        monkeypatch.setattr(CpuBackend, "open", like_a_gpu)
        gc.collect()  # An earlier test's garbage would take the room.
        with fullres.budget("32MiB", device="cpu"):
            pool = engine().pool
            slack = pool._slack
            pool._slack += pool.capacity - room
            try:
                yield engine().policy.evictor
            finally:
                pool._slack = slack
        # A tensor may die during its D2H copy, since nobody will read the copy.
        assert set(streams.faults) <= {"a device buffer was freed under a copy"}

    return budget
