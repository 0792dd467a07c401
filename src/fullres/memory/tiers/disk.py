"""The last backing store, which is one file of checksummed blocks."""

import ctypes
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import xxhash
from torch import Tensor

from ...errors import SpillError
from ...ir.box import Interval
from ...ir.tiles import address_of
from ...sizes import format_size
from ..free_list import FreeList
from .base import Transfer
from .io_thread import IOThread
from .spill_dir import SpillDir
from .spill_file import SpillFile

_REMEMBERED = 512e6  # The measured rate follows about this many of the latest bytes.
_WAY_OUT = "Free some space, name another spill_dir (--spill-dir), or raise the budget."


@dataclass(slots=True)
class DiskHandle:
    runs: list[Interval]
    file: SpillFile
    checksum: int | None = None


class Disk:
    """Writes and reads blocks. Jobs run in order, so a freed range can be reused at once."""

    def __init__(self, folder: SpillDir, shares_cores: bool = False) -> None:
        self.folder = folder
        self.extents = FreeList()
        self.written = 0
        self._timed_bytes, self._timed_seconds = 64e6, 64e6 / 1.5e9  # This is a first guess.
        self._file: SpillFile | None = None
        self._retired: list[SpillFile] = []  # in earlier folders, and only read
        self._worker = IOThread(shares_cores)

    @property
    def bytes_per_second(self) -> float:
        return self._timed_bytes / self._timed_seconds

    @property
    def capacity(self) -> int:
        return self.folder.limit - self.extents.size + self.extents.available

    @property
    def size(self) -> int:
        return self.extents.size

    def delay(self, nbytes: int) -> float:
        return nbytes / self.bytes_per_second

    def prepare(self, nbytes: int, seconds: float) -> None:
        """Do nothing, since the file grows as it is written."""

    def write(self, *pieces: Tensor) -> tuple[DiskHandle, Transfer]:
        nbytes = sum(piece.numel() for piece in pieces)
        missing = FreeList.rounded(nbytes) - self.extents.available
        if missing > 0:
            self._grow(missing)
        assert self._file is not None
        handle = DiskHandle(self.extents.take(nbytes), self._file)
        self.written += nbytes
        return handle, self._start(partial(self._write, handle, pieces), nbytes)

    def read(self, handle: DiskHandle, *pieces: Tensor) -> Transfer:
        nbytes = sum(piece.numel() for piece in pieces)
        return self._start(partial(self._read, handle, pieces), nbytes)

    def read_to_host(self, handle: DiskHandle, into: Tensor) -> None:
        self.read(handle, into).wait()

    def expect(self, handle: DiskHandle) -> None:
        handle.file.expect(handle.runs)

    def free(self, handle: DiskHandle) -> None:
        if handle.file is self._file:
            self.extents.give(handle.runs)

    def move_to(self, folder: SpillDir) -> None:
        """Write to that folder from now on. What has been written stays readable."""
        if folder.path != self.folder.path and self._file is not None:
            self._retired.append(self._file)
            self._file, self.extents = None, FreeList()
        self.folder, self.written = folder, 0

    def unpin(self) -> bool:
        return False

    def close(self) -> None:
        self._worker.close()
        for file in filter(None, [self._file, *self._retired]):
            file.raw.close()

    def _start(self, job: Callable[[], None], nbytes: int) -> Transfer:
        is_copy = self._file is None or not self._file.is_direct
        return self._worker.start(job, nbytes, is_copy)

    def require(self, nbytes: int) -> None:
        """Raise `SpillError` unless the file may grow by that much."""
        if self.extents.size + nbytes > self.folder.limit:
            raise SpillError(
                f"This step needs at least {format_size(self.extents.size + nbytes)} in the spill "
                f"folder {self.folder.path}, and may use {format_size(self.folder.limit)} there. "
                f"Raise disk_limit (--disk-limit) if you set it. {_WAY_OUT}"
            )

    def _grow(self, nbytes: int) -> None:
        self.require(nbytes)
        if self._file is None:
            self._file = SpillFile(self.folder.new_file())
            self.folder.warn_if_unsuitable()
        self.extents.grow(nbytes)

    def _write(self, handle: DiskHandle, pieces: Sequence[Tensor]) -> None:
        began, checksum = time.perf_counter(), xxhash.xxh3_64()
        try:
            for offset, memory in _scatter(handle.runs, pieces):
                checksum.update(memory)
                self._timed_bytes += len(memory)
                handle.file.write(offset, memory)
        except OSError as error:
            raise SpillError(
                f"Cannot write to the spill folder {self.folder.path}, where this step needs at "
                f"least {format_size(self.extents.size)}: {error.strerror}. {_WAY_OUT}"
            ) from error
        handle.checksum = checksum.intdigest()
        self._timed_seconds += time.perf_counter() - began
        if self._timed_bytes > _REMEMBERED:  # A file is slower to grow than to overwrite.
            self._timed_bytes, self._timed_seconds = self._timed_bytes / 2, self._timed_seconds / 2

    def _read(self, handle: DiskHandle, pieces: Sequence[Tensor]) -> None:
        checksum = xxhash.xxh3_64()
        try:
            for offset, memory in _scatter(handle.runs, pieces):
                handle.file.read(offset, memory)
                checksum.update(memory)
        except EOFError:
            raise self._damaged("the file has been cut short", pieces) from None
        except OSError as error:
            raise self._damaged(str(error.strerror), pieces) from error
        if checksum.intdigest() != handle.checksum:
            raise self._damaged("its checksum has changed", pieces)

    def _damaged(self, cause: str, pieces: Sequence[Tensor]) -> SpillError:
        size = format_size(sum(piece.numel() for piece in pieces))
        return SpillError(
            f"Cannot read a block of {size} back from the spill folder {self.folder.path}: "
            f"{cause}. Check the disk, or name another spill_dir (--spill-dir)."
        )


def _scatter(runs: list[Interval], pieces: Sequence[Tensor]) -> Iterator[tuple[int, memoryview]]:
    """Pair up ranges of the file with ranges of the pieces' memory."""
    rest = iter(runs)
    lo = hi = 0
    for piece in pieces:
        # `numpy()` would fix the storage's size for good.
        array = (ctypes.c_char * piece.numel()).from_address(address_of(piece))
        memory = memoryview(array).cast("B")
        while memory:
            if lo == hi:
                lo, hi = next(rest)
            count = min(hi - lo, len(memory))
            yield lo, memory[:count]
            lo, memory = lo + count, memory[count:]
