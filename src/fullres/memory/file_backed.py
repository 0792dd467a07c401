"""Tells whether a storage is a mapped file, whose pages the system can drop and read again."""

import ctypes
import mmap
import sys
from typing import NamedTuple

from torch import UntypedStorage

from ..ir.tiles import storage_address
from ..sizes import MIB

_WORTH_ASKING = 8 * MIB  # Asking Linux takes about a millisecond.
_NOT_ON_DISK = (b"/dev/", b"/memfd:", b"/SYSV")  # Shared memory is mapped under these names.
_MEM_MAPPED, _PAGE_READONLY = 0x40000, 2
_MADV_DONTNEED, _MADV_PAGEOUT = 4, 21


class FileMapping(NamedTuple):
    is_writable: bool
    is_shared: bool  # whether writes reach the file, or else stay in this process's own pages


def is_file_backed(storage: UntypedStorage) -> bool:
    """Return whether fullres, `numpy.memmap`, `torch.from_file` or the like mapped the storage."""
    return getattr(storage, "fullres_mapped", False) or mapping_of(storage) is not None


def mapping_of(storage: UntypedStorage) -> FileMapping | None:
    """Return how the program has mapped a storage from a file, if it has."""
    # PyTorch's allocator made every storage that can be resized.
    if storage.resizable() or storage.nbytes() < _WORTH_ASKING or storage.device.type != "cpu":
        return None
    try:
        return _mapping_at(storage_address(storage))
    except (OSError, RuntimeError):  # The system does not say, or the storage has no memory.
        return None


def release_pages(mapping: FileMapping, start: int, end: int) -> None:
    """Take the pages of a range out of resident memory. Their values stay as they are."""
    start -= start % mmap.PAGESIZE
    span = ctypes.c_void_p(start), ctypes.c_size_t(end - start)
    if sys.platform == "win32":
        ctypes.windll.kernel32.VirtualUnlock(*span)
    else:  # Dropping a private page would undo the writes to it.
        is_private = mapping.is_writable and not mapping.is_shared
        _LIBC.madvise(*span, _MADV_PAGEOUT if is_private else _MADV_DONTNEED)


if sys.platform == "win32":

    class _Region(ctypes.Structure):
        """Windows calls this MEMORY_BASIC_INFORMATION."""

        _fields_ = (
            ("base", ctypes.c_void_p),
            ("allocation_base", ctypes.c_void_p),
            ("allocation_protection", ctypes.c_uint32),
            ("size", ctypes.c_size_t),
            ("state", ctypes.c_uint32),
            ("protection", ctypes.c_uint32),
            ("kind", ctypes.c_uint32),
        )

    def _mapping_at(address: int) -> FileMapping | None:
        region = _Region()
        ctypes.windll.kernel32.VirtualQuery(
            ctypes.c_void_p(address), ctypes.byref(region), ctypes.c_size_t(ctypes.sizeof(region))
        )
        mapping = FileMapping(region.allocation_protection != _PAGE_READONLY, is_shared=False)
        return mapping if region.kind == _MEM_MAPPED else None

else:
    _LIBC = ctypes.CDLL(None)

    def _mapping_at(address: int) -> FileMapping | None:
        with open("/proc/self/maps", "rb") as regions:
            for region in regions:  # A line reads: START-END mode offset device inode PATH
                start, _, end = region[: region.index(b" ")].partition(b"-")
                if int(start, 16) <= address < int(end, 16):
                    _, mode, _, _, _, *name = region.split(maxsplit=5)
                    path = b"".join(name)
                    on_disk = path.startswith(b"/") and not path.startswith(_NOT_ON_DISK)
                    return FileMapping(b"w" in mode, b"s" in mode) if on_disk else None
        return None
