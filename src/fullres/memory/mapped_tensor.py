"""Reads a tensor in a mapped file in place, and keeps its pages out of resident memory."""

from collections.abc import Callable

import xxhash
from torch import Tensor

from ..errors import FullresError
from ..ir.box import Box, Grid, Index, axis_order
from ..ir.tiles import address_of, bytes_of, copy_of, crop
from ..sizes import MIB
from .block_array import Borrowed
from .file_backed import FileMapping, release_pages


class MappedTensor(Borrowed):
    """NumPy can write to a mapping unseen, so one that is writable is checked as it is read.

    `epoch` gives a number that changes whenever the program may have run.
    """

    __slots__ = "_checked", "_checksums", "_epoch", "_mapping", "_slabs"

    def __init__(self, tensor: Tensor, mapping: FileMapping, epoch: Callable[[], int]) -> None:
        super().__init__(tensor)
        self._mapping, self._epoch, self._checked = mapping, epoch, dict[Index, int]()
        order = axis_order(tensor.stride())
        self._slabs = Grid.of_size(tuple(tensor.shape), 2 * MIB // tensor.itemsize, order)
        indices = self._slabs.indices() if mapping.is_writable else ()
        self._checksums = {index: self._checksum(index) for index in indices}

    def read(self, box: Box) -> Tensor:
        for index in self._slabs.touching(box) if self._checksums else ():
            if self._checked.get(index) != self._epoch():
                if self._checksum(index) != self._checksums[index]:
                    raise FullresError(
                        "A memory-mapped array was changed while fullres still needed its old "
                        "values, which it reads in place. Leave it alone until the step has ended, "
                        "or give PyTorch a copy of the array."
                    )
                self._checked[index] = self._epoch()
        return self._copy(box)

    def copies(self, box: Box) -> bool:
        return True

    def _checksum(self, index: Index) -> int:
        return xxhash.xxh3_64_intdigest(bytes_of(self._copy(self._slabs.box(index))).numpy().data)

    def _copy(self, box: Box) -> Tensor:
        part = crop(self.tensor, box)
        copy = copy_of(part)
        start = address_of(part)
        reach = sum([(n - 1) * stride for n, stride in zip(part.shape, part.stride())])
        release_pages(self._mapping, start, start + (reach + 1) * part.itemsize)
        return copy
