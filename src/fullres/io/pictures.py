"""PNG, JPEG and the other formats that Pillow decodes whole."""

from pathlib import Path

import numpy as np
from PIL import Image, UnidentifiedImageError

from ..errors import ImageFileError
from .arrays import ArraySource
from .source import ImageSource, choose_level


def open_picture(path: Path, level: int) -> ImageSource:
    try:
        picture = Image.open(path)
    except UnidentifiedImageError:
        raise ImageFileError(
            f"Cannot read {path}: it is damaged, or in no format that fullres knows. Those are "
            "TIFF, the slides of OpenSlide, Zarr, HDF5, NIfTI, .npy and the pictures of Pillow. "
            "For any other, give imread an array from that format's own library."
        ) from None
    with picture:
        choose_level(path, level, 1)
        picture.load()
        values = np.array(picture)
        return ArraySource(values.view(np.uint8) != 0 if values.dtype == bool else values)
