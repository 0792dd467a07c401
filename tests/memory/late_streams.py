"""CUDA's streams on a CPU, as unhelpful as their contract allows.

Kernels run at once. A copy has three moments, each put off until something forces it:

    run        the device's side of it happens, because the kernels' stream waits for it
    delivered  a D2H copy's bytes reach the slab, because an H2D copy or the host waits for it
    seen       the host knows that it is over

A copy does not keep its device buffer alive. Whatever a card would corrupt is corrupted here, and
is also listed in `faults`, since a step may never read the damaged bytes.
"""

import random
import weakref

import torch

from fullres.dispatch.pytorch import torch_private
from fullres.ir.tiles import storage_of

POISON = 0xFF  # NaN in every floating type


class Stream:
    def __init__(self):
        self.copies = []
        self.seen = 0
        self.clock = {}  # per stream, how many of its copies precede this one's next work
        self.after_kernels = False


class Event:
    def __init__(self, streams, clock, kernels):
        self.streams, self.clock, self.kernels = streams, dict(clock), kernels

    def query(self):
        if self.streams.rng.random() < self.streams.haste:
            self.synchronize()
        return all(stream.seen >= count for stream, count in self.clock.items())

    def synchronize(self):
        copies = unseen(self.clock)
        for copy in copies:
            copy.deliver()
        for copy in copies:
            copy.finish()
        for stream, count in self.clock.items():
            stream.seen = max(stream.seen, count)


def unseen(clock):
    return [copy for stream, count in clock.items() for copy in stream.copies[stream.seen : count]]


class Copy:
    def __init__(self, stream, buffer, slab, is_h2d, faults):
        self.slab, self.is_h2d, self.faults = slab, is_h2d, faults
        self.storage, self.offset = weakref.ref(storage_of(buffer)), buffer.storage_offset()
        self.earlier, self.ordered = dict(stream.clock), stream.after_kernels
        self.data, self.delivered = None, False
        if is_h2d:
            buffer.fill_(POISON)

    def run(self):
        if self.data is not None:
            return
        if self.is_h2d:
            for copy in unseen(self.earlier):
                if not copy.delivered:
                    copy.deliver()
        buffer = torch.full_like(self.slab, POISON)
        if (storage := self.storage()) is None:
            self.faults.append("a device buffer was freed under a copy")
        elif not self.ordered:
            self.faults.append("a copy overtook the kernels")
        else:
            buffer.set_(storage, self.offset, self.slab.shape, (1,))
        self.data = (self.slab if self.is_h2d else buffer).clone()
        if self.is_h2d:
            buffer.copy_(self.data)

    def deliver(self):
        self.run()
        if not self.is_h2d and not self.delivered:
            self.slab.copy_(self.data)
        self.delivered = True

    def finish(self):
        if not torch.equal(self.slab, self.data):
            self.faults.append("a slab was reused under a copy")
        self.slab = self.data = None  # or the next budget would find them, and spill them


class LateStreams:
    """`haste` is the chance that an event turns out to be over when it is queried."""

    device = torch.device("cpu")

    def __init__(self, seed=0, haste=0.0, pinnable=float("inf")):
        self.rng, self.haste, self.pinnable = random.Random(seed), haste, pinnable
        self.main, self.up, self.down = Stream(), Stream(), Stream()
        self.faults, self.pins = [], []
        self._kernels = 0

    @property
    def idle(self):
        return all(stream.seen == len(stream.copies) for stream in (self.up, self.down))

    def current(self):
        return self.main

    def record(self, stream):
        if stream is self.main:
            return Event(self, stream.clock, self._kernels)
        # An event ends a batch of copies. The caller may issue any kernel before the next batch.
        self._kernels += 1
        self.up.after_kernels = self.down.after_kernels = False
        return Event(self, stream.clock, None)

    def wait(self, stream, event):
        for other, count in event.clock.items():
            stream.clock[other] = max(stream.clock.get(other, 0), count)
        stream.after_kernels |= event.kernels == self._kernels
        if stream is self.main:
            with torch_private.unseen():  # a dying tensor waits too, outside the engine
                for copy in unseen(event.clock):
                    if copy.data is None:
                        copy.run()

    def copy(self, stream, destination, source):
        is_h2d = stream is self.up
        buffer, slab = (destination, source) if is_h2d else (source, destination)
        stream.copies.append(Copy(stream, buffer, slab, is_h2d, self.faults))
        stream.clock[stream] = len(stream.copies)

    def rates(self):
        return 12e9, 3e9

    def pin(self, nbytes):
        self.pins.append(nbytes)
        if sum(self.pins) > self.pinnable:
            raise RuntimeError("CUDA error: out of memory")
        return torch.empty(nbytes, dtype=torch.uint8)


class LateThread:
    """Stands in for the disk's thread. Jobs run in order, once one is waited for."""

    def __init__(self):
        self.jobs = []

    def submit(self, function, *args):
        self.jobs.append(job := LateJob(self, function, args))
        return job

    def shutdown(self, cancel_futures):
        self.jobs.clear()


class LateJob:
    def __init__(self, thread, function, args):
        self.thread, self.function, self.args = thread, function, args

    def done(self):
        return self not in self.thread.jobs

    def result(self):
        while not self.done():
            job = self.thread.jobs.pop(0)
            job.function(*job.args)


def make_late(host):
    """Delay a host tier's disk too, and poison each range of its slabs when it is freed."""
    give = host.extents.give

    def poisoning(runs):
        for piece in host._pieces(runs, sum(hi - lo for lo, hi in runs)):
            piece.fill_(POISON)
        give(runs)

    host.extents.give, host.disk._worker._thread = poisoning, LateThread()
    return host
