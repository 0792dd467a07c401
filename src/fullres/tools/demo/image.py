"""Reads or generates the demo's image, as height x width x 3 bytes."""

import numpy as np
import psutil
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from ...errors import UsageError
from ...sizes import format_size

Pixels = NDArray[np.uint8]

SMALLEST_SIDE = 16
_DECODING_BYTES_PER_PIXEL = 16


def generate(width: int = 1792, height: int = 1344) -> Pixels:
    """Return clouds with sharp contours, which like a photograph have detail at every scale."""
    random = np.random.default_rng(0)
    channels = []
    for _ in range(3):
        field = np.zeros((height, width), np.float32)
        for cells in (4, 16, 64, 256):
            coarse = Image.fromarray(random.standard_normal((cells, cells), np.float32))
            field += np.asarray(coarse.resize((width, height), Image.Resampling.BICUBIC)) / cells
        channels.append(_stretch(field + 0.3 * (np.floor(field * 24) % 2)))
    return np.stack(channels, axis=-1)


def read(path: str) -> Pixels:
    # Pillow's guard is for strangers' uploads. Here large is the point, and memory is checked.
    guard, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        with Image.open(path) as image:
            _check_size(path, *image.size)
            if image.mode.startswith(("I", "F")):  # `convert` would clip these at 255
                return np.stack([_stretch(np.array(image, np.float32))] * 3, axis=-1)
            image.info.pop("transparency", None)
            return np.asarray(image.convert("RGB"))
    except UsageError:
        raise
    except UnidentifiedImageError:
        raise UsageError(f"Cannot read {path} as an image. Give a PNG, JPEG or TIFF.") from None
    except (OSError, SyntaxError, ValueError) as error:  # Pillow has all three for damaged files
        reason = getattr(error, "strerror", None) or error
        raise UsageError(f"Cannot read {path}: {reason}.") from None
    finally:
        Image.MAX_IMAGE_PIXELS = guard


def _check_size(path: str, width: int, height: int) -> None:
    if min(width, height) < SMALLEST_SIDE:
        raise UsageError(
            f"{path} is {width} x {height}. The network needs {SMALLEST_SIDE} pixels on each side."
        )
    need = width * height * _DECODING_BYTES_PER_PIXEL
    if need > psutil.virtual_memory().available:
        raise UsageError(
            f"{path} is {width} x {height}. Decoding it takes up to {format_size(need)}, which is "
            "more than is free. Give a smaller image."
        )


def _stretch(values: NDArray[np.floating]) -> Pixels:
    """Map the range in use onto 0-255, in place: a 16-bit file often holds only 12."""
    finite = np.isfinite(values)
    values[~finite] = values.min(where=finite, initial=np.inf) if finite.any() else 0
    values -= values.min()
    values *= 255 / (float(values.max()) or 1)
    return values.round(out=values).astype(np.uint8)
