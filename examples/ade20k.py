"""ADE20K's colour masks as labels, and how steps relate to epochs."""

import csv
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

CLASSES = 150
IGNORE = 255
INDICES = 26 * 256  # R // 10 is at most 25


def object_indices(mask: Image.Image) -> np.ndarray:
    """Each pixel's index in the full data set. Blue numbers instances, and 0 is unlabelled."""
    if mask.mode not in ("RGB", "RGBA", "P"):
        raise ValueError(f"a colour mask is needed, and this one has mode {mask.mode}")
    pixels = np.asarray(mask.convert("RGB")).astype(np.int32)  # the product overflows 8 bits
    return pixels[..., 0] // 10 * 256 + pixels[..., 1]


def read_table(path: Path) -> np.ndarray:
    """A label for every index, from rows of `index,class` with classes from 1 to 150.

    Class 1 is label 0. What the table leaves out, or gives class 0, is ignored by the loss.
    """
    with path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
        rows = [(line, row) for line, row in enumerate(csv.reader(file), 1) if "".join(row).strip()]
    if rows and not any(character.isdigit() for character in rows[0][1][0]):
        del rows[0]  # a heading
    classes: dict[int, int] = {}
    for line, row in rows:
        where = f"{path}, line {line}"
        try:
            index, benchmark_class = map(int, row[:2])
        except ValueError:
            raise ValueError(f"{where}: expected index,class but found {row}") from None
        if not 0 <= benchmark_class <= CLASSES:
            raise ValueError(f"{where}: class {benchmark_class} is not from 0 to {CLASSES}")
        if not (1 if benchmark_class else 0) <= index < INDICES:
            raise ValueError(f"{where}: index {index} is not from 1 to {INDICES - 1}")
        if classes.setdefault(index, benchmark_class) != benchmark_class:
            raise ValueError(f"{where}: index {index} already has class {classes[index]}")
    if not any(classes.values()):
        raise ValueError(f"{path} gives no index a class")
    table = np.full(INDICES, IGNORE, np.uint8)
    for index, benchmark_class in classes.items():
        table[index] = benchmark_class - 1 if benchmark_class else IGNORE
    return table


def labels_of(mask: Image.Image, table: np.ndarray) -> np.ndarray:
    return table[object_indices(mask)]


def find_pairs(folder: Path) -> list[tuple[Path, Path]]:
    """Every NAME_seg.png at any depth, with its NAME.jpg."""
    masks = sorted(folder.rglob("*_seg.png"))
    if not masks:
        raise ValueError(f"{folder} holds no colour masks (NAME_seg.png beside NAME.jpg)")
    pairs = [(mask.with_name(mask.name.removesuffix("_seg.png") + ".jpg"), mask) for mask in masks]
    for image, mask in pairs:
        if not image.is_file():
            raise ValueError(f"{mask} has no {image.name} beside it")
    return pairs


@dataclass(frozen=True)
class Epoch:
    """One pass over the images. A short last batch is dropped: its statistics would be poor."""

    images: int
    batch: int

    def __post_init__(self) -> None:
        if self.images < self.batch:
            raise ValueError(f"{self.images} images do not fill one batch of {self.batch}")

    @property
    def steps(self) -> int:
        return self.images // self.batch

    def steps_for(self, epochs: float) -> int:
        if not 0 < epochs < math.inf:
            raise ValueError(f"cannot train for {epochs} epochs")
        return max(1, math.ceil(round(epochs * self.steps, 6)))

    def epochs_for(self, steps: int) -> float:
        return steps / self.steps


def generate(folder: Path, images: int, side: int) -> Path:
    """Writes scenes of rectangles with masks in ADE20K's encoding, and gives their table."""
    folder.mkdir(exist_ok=True)
    rng = np.random.default_rng(0)
    indices = rng.choice(np.arange(1, 3000), CLASSES + 10, replace=False).tolist()
    for number in range(images):
        extent = rng.integers(side, side * 3 // 2, 2)
        image, mask = (Image.new("RGB", tuple(extent.tolist())) for _ in range(2))
        for instance, index in enumerate(rng.choice(indices[-20:], 12).tolist()):
            corner = rng.uniform(-0.1, 0.7, 2) * extent
            box = [*corner, *(corner + rng.uniform(0.2, 0.5, 2) * extent)]
            ImageDraw.Draw(image).rectangle(box, tuple(index * k % 256 for k in (37, 91, 163)))
            ImageDraw.Draw(mask).rectangle(box, (index // 256 * 10, index % 256, instance))
        image.save(folder / f"scene{number}.jpg")
        mask.save(folder / f"scene{number}_seg.png")
    table = folder / "classes.csv"
    rows = (f"{index},{number}\n" for number, index in enumerate(indices[:CLASSES], 1))
    table.write_text("index,class\n" + "".join(rows))
    return table
