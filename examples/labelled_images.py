"""Reads pairs of an image and its labels from a folder, or generates them."""

from pathlib import Path

import numpy as np
from blobs import blobs
from PIL import Image

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
FOLDER_HELP = "has images/ and labels/, whose files share their names; default: generated cells"


class LabelledImages:
    """Gives 8-bit RGB pixels and integer labels, with 0 for the background. It wraps around."""

    def __init__(self, folder: Path | None, generated_size: int) -> None:
        self._size, self._pairs = generated_size, []
        if folder is None:
            return
        labels = {path.stem: path for path in folder.glob("labels/[!.]*")}
        for image in sorted(folder.glob("images/[!.]*")):
            if image.stem not in labels:
                raise SystemExit(f"{image} has no file of the same name in {folder / 'labels'}.")
            self._pairs.append((image, labels[image.stem]))
        if not self._pairs:
            raise SystemExit(f"{folder / 'images'} has no images.")

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        if not self._pairs:
            grey, labels = blobs((self._size, self._size), 16, self._size // 16, seed=index)
            return np.stack([grey] * 3, axis=-1), labels.astype(np.int64)
        image_path, labels_path = self._pairs[index % len(self._pairs)]
        with Image.open(image_path) as image, Image.open(labels_path) as drawn:
            if image.mode.startswith(("I", "F")):
                raise SystemExit(f"{image_path} has more than 8 bits. Scale it to 8 bits first.")
            pixels, labels = np.array(image.convert("RGB")), np.array(drawn).astype(np.int64)
        if labels.shape != pixels.shape[:2]:
            raise SystemExit(f"{labels_path} must have one channel, and the size of its image.")
        return pixels, labels


def normalised(pixels: np.ndarray) -> np.ndarray:
    """Returns a batch of one, channels first, with ImageNet's mean and deviation taken out."""
    return np.ascontiguousarray(((pixels / np.float32(255) - MEAN) / STD).transpose(2, 0, 1)[None])
