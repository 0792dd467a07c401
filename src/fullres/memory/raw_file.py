"""Reads and writes boxes of an array that lies in a file as it would in memory.

The file is not mapped: mapped pages count as resident, and those of a cut file are a bus error.
"""

from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..ir.box import Box, Shape, dense_strides, extent, relative, slices, volume
from ..sizes import KIB, MIB

_LONGEST_READ = 4 * MIB
_SEEK = 16 * KIB  # One more call takes as long as reading so many bytes.


class RawArray(NamedTuple):
    offset: int
    strides: Shape  # in bytes, and none is negative
    dtype: np.dtype[Any]

    @classmethod
    def dense(cls, offset: int, shape: Sequence[int], dtype: np.dtype[Any]) -> "RawArray":
        """Return the layout of an array in C order."""
        return cls(offset, tuple([n * dtype.itemsize for n in dense_strides(shape)]), dtype)

    def read(self, file: IO[bytes], box: Box) -> NDArray[Any]:
        """Return the values in `box`, or raise `EOFError`."""
        values = np.empty(extent(box), self.dtype)
        for part in self._runs(box, with_gaps=True):
            start, length = self._span(part)
            file.seek(start)
            if len(data := file.read(length)) < length:
                raise EOFError("the file ends before its last pixel")
            run = np.ndarray(extent(part), self.dtype, data, strides=self.strides)
            values[slices(relative(part, box))] = run
        return values

    def write(self, file: IO[bytes], box: Box, values: NDArray[Any]) -> None:
        """Write the values of `box` to a buffered file. The array must be in C order."""
        for part in self._runs(box, with_gaps=False):
            file.seek(self._span(part)[0])
            file.write(values[slices(relative(part, box))].tobytes())

    def _span(self, box: Box) -> tuple[int, int]:
        """Return where a box begins in the file, and how many bytes lie from there to its end."""
        start = sum([lo * stride for (lo, _), stride in zip(box, self.strides)])
        reach = sum([(hi - lo - 1) * stride for (lo, hi), stride in zip(box, self.strides)])
        return self.offset + start, reach + self.dtype.itemsize

    def _runs(self, box: Box, with_gaps: bool) -> Iterator[Box]:
        """Cut a box into those that are worth one call each."""
        length, nbytes = self._span(box)[1], volume(box) * self.dtype.itemsize
        open_axes = [axis for axis, (lo, hi) in enumerate(box) if hi - lo > 1]
        if not open_axes:
            yield box
            return
        axis = max(open_axes, key=self.strides.__getitem__)
        lo, hi = box[axis]
        is_dense = length - nbytes <= ((hi - lo) * _SEEK + nbytes if with_gaps else 0)
        step = max(1, _LONGEST_READ // max(1, self.strides[axis])) if is_dense else 1
        if step >= hi - lo:
            yield box
            return
        for start in range(lo, hi, step):
            part = (*box[:axis], (start, min(start + step, hi)), *box[axis + 1 :])
            yield from self._runs(part, with_gaps)
