"""The data of a node whose values stay in a file, and are read again whenever a tile needs them."""

import os
import threading
import time
from collections import Counter
from functools import partial
from io import BufferedRandom
from itertools import product
from math import prod
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..errors import SpillError
from ..ir.box import (
    Box,
    Index,
    Shape,
    ceil_div,
    chunk_boxes,
    extent,
    overlap,
    relative,
    slices,
    volume,
    whole,
)
from ..ir.node import Streamed
from ..sizes import KIB, MIB, format_size
from .chunk_cache import CACHE, THREADS, Shelf
from .raw_file import RawArray

_SMALLEST_CHUNK = 128 * KIB  # Smaller ones are taken together, or Python would set the pace.
_PIECE = 4 * MIB  # of a file that is read from end to end
_SLOW = 30e6  # Bytes a second, on all threads. Below this, even a slow disk beats the decoder.


class Source(Protocol):
    """An array that can be read a box at a time, on any thread."""

    shape: Shape
    dtype: np.dtype[Any]  # in this machine's byte order
    chunks: Shape | None  # the boxes that are decoded whole, or None if any box costs only itself

    def read(self, box: Box) -> NDArray[Any]:
        """Return the values in `box`, in an array that nothing else uses."""


class FileData(Streamed):
    """Puts boxes together from decoded chunks, which the cache keeps for the neighbouring tiles.

    Where the chunks do not suit the tiles, or are slow to decode, they go to a scratch file.
    """

    def __init__(self, source: Source) -> None:
        self.source, self.shape, self.itemsize = source, source.shape, source.dtype.itemsize
        self.chunks = source.chunks and self._grown(source.chunks, _SMALLEST_CHUNK)
        self._shelf, self._scratch = Shelf(), _ScratchFile()
        self._decodes, self._served = Counter[Index](), Counter[Index]()  # times, and elements
        self._decoded_bytes, self._decoding_seconds = 0, 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        return FileData, (self.source,)

    def read(self, box: Box) -> Tensor:
        if not self.chunks:
            return torch.from_numpy(self.source.read(box))
        values = np.empty(extent(box), self.source.dtype)
        indices, cover = self._touching(box), self.cover(box)
        # The chunks of such a box are mostly read by its neighbours, and would be gone by then.
        crowded = cover > max(CACHE.capacity, 4 * values.nbytes)
        ahead = 0
        for place, index in enumerate(indices):
            ahead = max(ahead, place + 1)
            while ahead < len(indices) and self._prefetch(indices[ahead]):
                ahead += 1
            part = overlap(box, self._box(index))
            values[slices(relative(part, box))] = self._part(index, part, crowded)
        return torch.from_numpy(values)

    def boxes(self) -> list[Box]:
        return chunk_boxes(self.shape, self._grown(self.chunks or [1] * len(self.shape), _PIECE))

    def prefetch(self, box: Box) -> bool:
        return not self.chunks or all(map(self._prefetch, self._touching(box)))

    def cover(self, box: Box) -> int:
        axes = zip(box, self.chunks or (), self.shape)
        lengths = [min(n, ceil_div(hi, c) * c) - lo // c * c for (lo, hi), c, n in axes]
        return prod(lengths) * self.itemsize if self.chunks else 0

    def waste(self, box: Box) -> int:
        split = next((a for a, n in enumerate(extent(box)) if n < self.shape[a]), len(box))
        row = box[: split + 1] + whole(self.shape[split + 1 :])
        return (
            0
            if self.cover(row) <= CACHE.capacity
            else self.cover(box) - volume(box) * self.itemsize
        )

    def workspace(self, box: Box) -> int:
        nbytes = prod(self.chunks) * self.itemsize if self.chunks else 0
        if 4 * nbytes <= CACHE.capacity or all(map(self._scratch.holds, self._touching(box))):
            return 0
        return 2 * nbytes  # encoded and decoded

    def _grown(self, chunks: Shape | list[int], nbytes: int) -> Shape:
        """Return a multiple of `chunks` that holds about `nbytes`, longest along the last axes."""
        grown = [min(c, n) for c, n in zip(chunks, self.shape)]
        for axis in reversed(range(len(grown))):
            times = max(1, nbytes // (prod(grown) * self.itemsize))
            grown[axis] = min(self.shape[axis], grown[axis] * times)
        return tuple(grown)

    def _touching(self, box: Box) -> list[Index]:
        spans = zip(box, self.chunks or ())
        return list(product(*[range(lo // c, ceil_div(hi, c)) for (lo, hi), c in spans]))

    def _box(self, index: Index) -> Box:
        axes = zip(index, self.chunks or (), self.shape)
        return tuple([(i * c, min(n, (i + 1) * c)) for i, c, n in axes])

    def _prefetch(self, index: Index) -> bool:
        return self._scratch.holds(index) or CACHE.prefetch(*self._request(index))

    def _request(self, index: Index) -> tuple[Shelf, Index, int, Any]:
        nbytes = volume(self._box(index)) * self.itemsize
        return self._shelf, index, nbytes, partial(self._decode, index)

    def _decode(self, index: Index) -> NDArray[Any]:
        began = time.thread_time()
        chunk = self.source.read(self._box(index))
        self._decoding_seconds += time.thread_time() - began
        self._decoded_bytes += chunk.nbytes
        self._decodes[index] += 1
        return chunk

    def _part(self, index: Index, part: Box, crowded: bool) -> NDArray[Any]:
        inside = relative(part, self._box(index))
        if self._scratch.holds(index):
            return self._scratch.read(index, inside)
        chunk, decodes = CACHE.get(*self._request(index)), self._decodes[index]
        wasteful = decodes > 3 and 2 * self._served[index] < chunk.size
        slow = decodes > 2 and THREADS * self._decoded_bytes < _SLOW * self._decoding_seconds
        oversized = chunk.nbytes > CACHE.capacity and volume(part) < chunk.size
        if crowded or wasteful or slow or oversized:
            self._scratch.write(index, chunk)
            CACHE.discard(self._shelf, index)
        self._served[index] += volume(part)
        return chunk[slices(inside)]


class _ScratchFile:
    """Decoded chunks in a temporary file, from which any box costs only its own bytes."""

    def __init__(self) -> None:
        self._process = 0
        self._places: dict[Index, RawArray] = {}

    def holds(self, index: Index) -> bool:
        return index in self._places and self._process == os.getpid()

    def read(self, index: Index, box: Box) -> NDArray[Any]:
        with self._lock:
            return self._places[index].read(self._file, box)

    def write(self, index: Index, chunk: NDArray[Any]) -> None:
        folder = CACHE.folder
        if self._process != os.getpid():  # A forked child would share the file's position.
            self._file, self._lock = folder.new_file(), threading.Lock()
            self._process, self._places, self._size = os.getpid(), {}, 0
        with self._lock:
            place = RawArray.dense(self._size, chunk.shape, chunk.dtype)
            try:
                if self._size + chunk.nbytes > folder.limit:
                    raise OSError(0, f"the limit is {format_size(folder.limit)}")
                buffered = BufferedRandom(self._file)
                place.write(buffered, whole(chunk.shape), chunk)
                buffered.detach()
            except OSError as error:
                raise SpillError(
                    f"Cannot keep the decoded pixels of an image in the spill folder "
                    f"{folder.path}: {error.strerror}. Free some space, name another spill_dir "
                    "(--spill-dir), or save the image in tiles."
                ) from error
            self._places[index], self._size = place, self._size + chunk.nbytes

    def __del__(self) -> None:
        if self._process:
            self._file.close()
