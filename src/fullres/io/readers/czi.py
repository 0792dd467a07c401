"""Zeiss's CZI, through pylibCZIrw."""

import os
import threading
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from ...ir.box import Box
from ..geometry import Geometry
from ..libraries import library
from .choice import Choice
from .slides import open_slide
from .source import ImageSource, PlanesSource

_LETTERS = {"B": "Q", "V": "A", "I": "I", "R": "R", "H": "H", "T": "T", "C": "C", "Z": "Z"}
_TYPES = {"Gray8": "u1", "Bgr24": "u1", "Gray16": "u2", "Bgr48": "u2"}  # The others are floats.


def open_czi(path: Path, choice: Choice) -> ImageSource:
    """Open one scene. A brightfield slide with a pyramid is one image of all its scenes."""
    with library("pylibCZIrw.czi", "czi", path).open_czi(str(path)) as file:
        blocks = list[tuple[int, int, bool]]()

        def note(_: int, block: Any) -> bool:
            stored = block.physicalSize
            blocks.append((stored.h, stored.w, stored.w < block.logicalRect.w))
            return True

        file.enumerate_subblocks(note)
        is_flat = all(file.total_bounding_box.get(name, (0, 1))[1] == 1 for name in _LETTERS)
        if is_flat and file.pixel_types == {0: "Bgr24"} and any(block[2] for block in blocks):
            return open_slide(path, choice)
        scenes = file.scenes_bounding_rectangle_no_pyramid
        scenes = scenes or {None: file.total_bounding_rectangle_no_pyramid}
        names = [f"Scene {scene or 0}" for scene in scenes]
        scene = list(scenes)[choice.image_of(path, names)]
        source = CziSource(path, file, scene, scenes[scene], max(blocks)[:2])
    source.series = names
    return source


class CziSource(PlanesSource):
    """Has those of the file's axes that are longer than one. Colours are RGB, on white."""

    def __init__(
        self, path: Path, file: Any, scene: int | None, area: Any, block: tuple[int, int]
    ) -> None:
        self.path, self.scene, self.corner = path, scene, (area.x, area.y)
        lengths = {name: file.total_bounding_box.get(name, (0, 1))[1] for name in _LETTERS}
        self.names = [name for name, length in lengths.items() if length > 1]
        self.stack, kinds = tuple([lengths[name] for name in self.names]), file.pixel_types.values()
        colours = (3,) if any(kind.startswith("Bgr") for kind in kinds) else ()
        dtype = np.result_type(*[_TYPES.get(kind, "f4") for kind in kinds])
        shape = (*self.stack, area.h, area.w, *colours)
        super().__init__(path, shape, dtype, (*[1] * len(self.stack), *block, *colours), [path])
        self.axes = "".join([_LETTERS[name] for name in self.names]) + "YX" + "S" * len(colours)
        distances = ElementTree.fromstring(file.raw_metadata).findall(".//Scaling/Items/Distance")
        sizes = {each.get("Id"): float(each.findtext("Value") or 0) * 1e6 for each in distances}
        self.geometry = Geometry.of_sizes({axis: sizes.get(axis) for axis in "ZYX"}, "µm")
        self._files: dict[int, tuple[Any, threading.Lock]] = {}  # by process

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_files": {}}

    def decode_plane(self, number: int, box: Box) -> NDArray[Any]:
        if os.getpid() not in self._files:
            reader = library("pylibCZIrw.czi", "czi", self.path).CziReader(str(self.path))
            self._files.setdefault(os.getpid(), (reader, threading.Lock()))
        (file, lock), ((top, bottom), (left, right), *colours) = self._files[os.getpid()], box
        area = self.corner[0] + left, self.corner[1] + top, right - left, bottom - top
        plane = dict(zip(self.names, map(int, np.unravel_index(number, self.stack or (1,)))))
        with lock:
            blank = (float(file.get_channel_pixel_type(plane.get("C", 0)).startswith("Bgr")),) * 3
            values = file.read(area, plane, self.scene, background_pixel=blank)
        if not colours:
            return values[..., 0]
        return np.broadcast_to(values[..., ::-1], (*values.shape[:2], 3))[..., slice(*colours[0])]
