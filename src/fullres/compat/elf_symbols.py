"""Finds functions that a shared library on Linux names in its symbol table, but does not export."""

import ctypes
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from ..sizes import MIB

_MAGIC = b"\x7fELF\x02\x01"  # This stands for 64 bits and little-endian numbers.
_SYMBOL_TABLE = 2
_SYMBOL = np.dtype([("name", "<u4"), ("kind", "V4"), ("address", "<u8"), ("size", "<u8")])
_CHUNK = _SYMBOL.itemsize * (MIB // 32)  # The tables take 90 MB, which a budget cannot spare.
_COMPARED = 16  # bytes


class _Section(NamedTuple):
    kind: int
    address: int
    offset: int
    size: int
    link: int


def addresses_of(library: Path, exported: str, names: list[str]) -> list[int] | None:
    """Return where these functions are in memory, or None if the file does not tell.

    The function `exported` shows where the library, which must be loaded already, begins.
    """
    with library.open("rb") as file:
        sections = _sections(file)
        symbols = next((section for section in sections if section.kind == _SYMBOL_TABLE), None)
        if symbols is None:
            return None
        places = _places_of(file, sections[symbols.link], [exported, *names])
        found: dict[str, int] = {}
        for _, chunk in _chunks(file, symbols):
            rows = np.frombuffer(chunk, _SYMBOL)
            rows = rows[np.isin(rows["name"], list(places)) & (rows["address"] > 0)]
            found.update((places[int(row["name"])], int(row["address"])) for row in rows)
        if len(found) <= len(names):
            return None
        known = ctypes.cast(ctypes.CDLL(str(library))[exported], ctypes.c_void_p).value or 0
        base = known - found[exported]
        for address in found.values():  # An upgrade may have replaced the file since it was loaded.
            code = next(s for s in sections if s.address and 0 <= address - s.address < s.size)
            file.seek(code.offset + address - code.address)
            if file.read(_COMPARED) != ctypes.string_at(base + address, _COMPARED):
                return None
    return [base + found[name] for name in names]


def _sections(file: BinaryIO) -> list[_Section]:
    magic, offset, size, count = struct.unpack("<6s34xQ10xHH", file.read(62))
    if magic != _MAGIC:
        return []
    file.seek(offset)
    return [_Section(*struct.unpack_from("<4xI8xQQQI", file.read(size))) for _ in range(count)]


def _places_of(file: BinaryIO, strings: _Section, names: list[str]) -> dict[int, str]:
    """Return each name by every offset at which it ends a string, since strings share tails."""
    places = {}
    for start, chunk in _chunks(file, strings, overlap=max(map(len, names))):
        for name in names:
            text, place = name.encode() + b"\0", -1
            while (place := chunk.find(text, place + 1)) >= 0:
                places[start + place] = name
    return places


def _chunks(file: BinaryIO, section: _Section, overlap: int = 0) -> Iterator[tuple[int, bytes]]:
    for start in range(0, section.size, _CHUNK):
        file.seek(section.offset + start)
        yield start, file.read(min(_CHUNK + overlap, section.size - start))
