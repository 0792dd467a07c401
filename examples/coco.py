"""Boxes in COCO's JSON format, for the two detectors: reading them, and generating some."""

import argparse
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

SHAPES = ("ellipse", "rectangle")


@dataclass
class Picture:
    path: Path
    boxes: list[list[float]] = field(default_factory=list)  # left, top, right, bottom
    classes: list[int] = field(default_factory=list)  # from 0, in the order of the category ids


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, metavar="JSON", help="annotations in COCO's format")
    parser.add_argument("--images", type=Path, metavar="FOLDER", help="default: that of --data")


def read(annotations: Path, images: Path) -> tuple[list[Picture], list[str]]:
    """The pictures and the class names. Crowds and empty boxes are left out."""
    try:
        data = json.loads(annotations.read_text("utf-8-sig"))
        names = dict(sorted((kind["id"], kind["name"]) for kind in data["categories"]))
        classes = {category: number for number, category in enumerate(names)}
        pictures = {image["id"]: Picture(images / image["file_name"]) for image in data["images"]}
        for note in data["annotations"]:
            left, top, width, height = note["bbox"]
            if width > 0 and height > 0 and not note.get("iscrowd"):
                pictures[note["image_id"]].boxes.append([left, top, left + width, top + height])
                pictures[note["image_id"]].classes.append(classes[note["category_id"]])
    except OSError as error:
        raise SystemExit(f"Cannot read {annotations}: {error.strerror}.") from None
    except KeyError as error:
        raise SystemExit(f"{annotations} is not in COCO's format: {error} is missing.") from None
    except (TypeError, ValueError) as error:
        raise SystemExit(f"{annotations} is not in COCO's format: {error}.") from None
    if not any(picture.boxes for picture in pictures.values()):
        raise SystemExit(f"{annotations} has no boxes.")
    for picture in pictures.values():
        if not picture.path.is_file():
            raise SystemExit(f"{picture.path} does not exist. Name the right folder with --images.")
    return list(pictures.values()), list(names.values())


def generate(folder: Path, sizes: Sequence[tuple[int, int]]) -> Path:
    """Writes one picture of three shapes per size, and gives the file of their boxes."""
    folder.mkdir(exist_ok=True)
    rng = np.random.default_rng(0)
    images, notes = [], []
    for number, (width, height) in enumerate(sizes):
        image = Image.fromarray(rng.integers(64, 128, (height, width, 3), np.uint8))
        for kind in rng.integers(len(SHAPES), size=3).tolist():
            corner = rng.uniform(0, 0.6, 2) * image.size
            extent = rng.uniform(0.15, 0.4, 2) * image.size
            draw = getattr(ImageDraw.Draw(image), SHAPES[kind])
            draw([*corner, *(corner + extent)], tuple(rng.integers(128, 256, 3).tolist()))
            box = [*corner, *extent]
            notes.append({"id": len(notes), "image_id": number, "category_id": kind, "bbox": box})
        image.save(folder / f"{number}.png")
        images.append(
            {"id": number, "file_name": f"{number}.png", "width": width, "height": height}
        )
    categories = [{"id": number, "name": name} for number, name in enumerate(SHAPES)]
    path = folder / "boxes.json"
    path.write_text(json.dumps({"images": images, "annotations": notes, "categories": categories}))
    return path
