"""Any array that can be sliced, such as Dask's."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...ir.box import Box, slices
from .source import ImageSource, usual_axes


class ArraySource(ImageSource):
    def __init__(self, array: Any) -> None:
        chunks = getattr(array, "chunksize", None) or getattr(array, "chunks", None)
        if chunks is not None:  # xarray lists the length of every chunk.
            chunks = [max(1, int(np.max(length))) for length in chunks]
        super().__init__(
            f"the {type(array).__name__} given to imread", array.shape, array.dtype, chunks
        )
        self.array, self.axes = array, usual_axes(self.shape, getattr(array, "dims", ()))

    def decode(self, box: Box) -> NDArray[Any]:
        return np.array(self.array[slices(box)])
