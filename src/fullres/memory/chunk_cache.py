"""Keeps the latest decoded chunks of all files in host memory, and decodes the next ones."""

import os
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any
from weakref import ref

from numpy.typing import NDArray

from ..ir.box import Index
from ..sizes import MIB, parse_size
from .tiers.spill_dir import SpillDir

THREADS = min(8, os.cpu_count() or 1)


class Shelf:
    """The cached chunks of one file. They are freed with it."""

    def __init__(self) -> None:
        self.chunks: dict[Index, Future[NDArray[Any]]] = {}


class ChunkCache:
    """Holds `capacity` bytes at most, and drops the least recently used chunk first."""

    def __init__(self) -> None:
        self.capacity = 32 * MIB  # A budget sets its own.
        self._folder: SpillDir | None = None
        self._sizes: OrderedDict[tuple[ref[Shelf], Index], int] = OrderedDict()
        self._restart()

    @property
    def folder(self) -> SpillDir:
        """The folder for decoded values that are not worth decoding again."""
        if self._folder is None:
            self._folder = SpillDir(None, parse_size("auto", "disk limit"))
        return self._folder

    @contextmanager
    def sized(self, capacity: int, folder: SpillDir) -> Iterator[None]:
        """Use this capacity and folder meanwhile."""
        before = self.capacity, self._folder
        self._resize(capacity, folder)
        try:
            yield
        finally:
            self._resize(*before)

    def get(
        self, shelf: Shelf, index: Index, nbytes: int, decode: Callable[[], NDArray[Any]]
    ) -> NDArray[Any]:
        """Return a chunk. If it fails to decode, the next call tries again."""
        with self._lock:
            key = ref(shelf), index
            future = self._request(shelf, index, nbytes, decode)
            self._unread_bytes -= self._unread.pop(key, 0)
            self._shrink()
        try:
            return future.result()
        except Exception:
            with self._lock:
                self._drop(key)
            raise

    def prefetch(
        self, shelf: Shelf, index: Index, nbytes: int, decode: Callable[[], NDArray[Any]]
    ) -> bool:
        """Start to decode a chunk, unless enough are waiting to be read. Return whether it did."""
        with self._lock:
            if index not in shelf.chunks:
                if 4 * (self._unread_bytes + nbytes) > self.capacity:
                    return False
                self._unread[ref(shelf), index] = nbytes
                self._unread_bytes += nbytes
            self._request(shelf, index, nbytes, decode)
            self._shrink()
            return True

    def discard(self, shelf: Shelf, index: Index) -> None:
        with self._lock:
            self._drop((ref(shelf), index))

    def _request(
        self, shelf: Shelf, index: Index, nbytes: int, decode: Callable[[], NDArray[Any]]
    ) -> Future[NDArray[Any]]:
        key = ref(shelf), index
        if index not in shelf.chunks:
            shelf.chunks[index] = self._decoders.submit(decode)
            self._sizes[key] = nbytes
            self._nbytes += nbytes
        self._sizes.move_to_end(key)
        return shelf.chunks[index]

    def _shrink(self) -> None:
        while self._nbytes > self.capacity:
            self._drop(next(iter(self._sizes)))

    def _drop(self, key: "tuple[ref[Shelf], Index]") -> None:
        self._nbytes -= self._sizes.pop(key, 0)
        self._unread_bytes -= self._unread.pop(key, 0)
        if (shelf := key[0]()) is not None:
            shelf.chunks.pop(key[1], None)

    def _resize(self, capacity: int, folder: SpillDir | None) -> None:
        with self._lock:
            self.capacity, self._folder = capacity, folder
            for key in list(self._sizes):
                self._drop(key)

    def _restart(self) -> None:
        """Begin empty. A forked child has none of its parent's threads."""
        self._lock = threading.Lock()
        self._decoders = ThreadPoolExecutor(THREADS, "fullres-decode")
        self._unread: dict[tuple[ref[Shelf], Index], int] = {}
        self._nbytes, self._unread_bytes = sum(self._sizes.values()), 0
        self._resize(32 * MIB, self._folder)


CACHE = ChunkCache()

if sys.platform != "win32":
    os.register_at_fork(after_in_child=CACHE._restart)
