"""`crop_and_resize`, as one grid of sampling points for each image. Its result is float32."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...ops.registry import aten
from .layout import elementwise
from .registry import Attrs, Static, expect, integers, translates

_BILINEAR, _NEAREST, _ZEROS = 0, 1, 0
_NOWHERE = -3.0  # in pixels, far enough outside an image to touch none of it


class CropGrid:
    """Lays the boxes' points out as `grid_sampler_2d` takes them.

    Every image gets as many slots as the image with the most boxes needs, one below the other.
    """

    def __init__(
        self, attrs: Attrs, image: Sequence[int], boxes: Tensor, owners: Static,
        crop: Sequence[int], dtype: torch.dtype,
    ) -> None:  # fmt: skip
        expect(len(boxes) and all(image) and min(crop) > 0, "it is empty")
        expect(0 <= owners.min() <= owners.max() < image[0], "a box names an image that is missing")
        self.batch, self.space, self.crop = image[0], image[1:3], crop
        self.dtype = dtype if dtype == torch.float64 else torch.float32
        self.mode = _NEAREST if attrs["method"] == "nearest" else _BILINEAR
        self.most = int(np.bincount(owners).max())
        order, slots = np.argsort(owners, kind="stable"), owners.astype(np.int64) * self.most
        slots[order] += np.arange(len(owners)) - np.searchsorted(owners[order], owners[order])
        in_place = np.array_equal(slots, np.arange(self.batch * self.most))
        self.slots = None if in_place else torch.from_numpy(slots).to(boxes.device)
        self.lines = [self._line(boxes, axis) for axis in (0, 1)]
        rows, columns = ((at >= 0) & (at <= n - 1) for at, n in zip(self.lines, self.space))
        self.inside = rows[:, :, None] & columns[:, None]

    def _line(self, boxes: Tensor, axis: int) -> Tensor:
        """Round as TensorFlow does, since that decides whether a point on the edge is inside."""
        first, last = boxes[:, axis, None], boxes[:, axis + 2, None]
        span, count = self.space[axis] - 1, self.crop[axis]
        if count == 1:
            return 0.5 * (first + last) * span
        gaps = boxes.new_full([1], count - 1)  # a GPU would multiply by a number's reciprocal
        steps = torch.arange(count, dtype=boxes.dtype, device=boxes.device)
        return first * span + steps * ((last - first) * span / gaps)

    def points(self) -> Tensor:
        lines = [at.to(self.dtype) for at in self.lines]
        lines = [(at + 0.5).floor() for at in lines] if self.mode == _NEAREST else lines
        y, x = (
            (2 * torch.where(self.inside, at, _NOWHERE) + 1) / n - 1
            for at, n in zip((lines[0][:, :, None], lines[1][:, None]), self.space)
        )
        return self.in_slots(torch.stack([x, y], -1))

    def in_slots(self, per_box: Tensor) -> Tensor:
        """Arrange a tensor of boxes, rows and columns by images, rows of all slots, and columns."""
        if self.slots is not None:
            empty = per_box.new_zeros(self.batch * self.most, *per_box.shape[1:])
            per_box = empty.index_add_(0, self.slots, per_box)
        return per_box.reshape(self.batch, -1, *per_box.shape[2:])

    def by_box(self, slotted: Tensor) -> Tensor:
        """Undo `in_slots`."""
        per_box = slotted.contiguous().view(-1, *self.crop, slotted.shape[-1])
        return per_box if self.slots is None else per_box.index_select(0, self.slots)

    def backward(self, grad: Tensor, images: Tensor, which: int) -> Tensor:
        grad = self.in_slots(grad).movedim(-1, 1).to(self.dtype)
        wanted = [which == 0, which == 1]
        options = self.mode, _ZEROS, False, wanted
        return aten.grid_sampler_2d_backward(grad, images, self.points(), *options)[which]


@translates("CropAndResize", static=[2, 3])
def crop_and_resize(
    attrs: Attrs, images: Tensor, boxes: Tensor, owners: Static, size: Static
) -> Tensor:
    grid = CropGrid(attrs, images.shape, boxes, owners, integers(size), images.dtype)
    planes = images.movedim(-1, 1).to(grid.dtype)
    sampled = aten.grid_sampler_2d(planes, grid.points(), grid.mode, _ZEROS, False)
    crops = grid.by_box(sampled.float().movedim(1, -1))
    if outside := attrs["extrapolation_value"]:
        crops = elementwise(torch.masked_fill, crops, ~grid.inside[..., None], value=outside)
    return crops


@translates("CropAndResizeGradImage", static=[2, 3])
def image_gradient(attrs: Attrs, grad: Tensor, boxes: Tensor, owners: Static, size: Static) -> Any:
    grid = CropGrid(attrs, shape := integers(size), boxes, owners, grad.shape[1:3], attrs["T"])
    like = grad.new_zeros(shape[0], shape[3], *shape[1:3], dtype=grid.dtype)
    planes = grid.backward(grad, like, 0).to(attrs["T"])
    return planes.contiguous(memory_format=torch.channels_last).movedim(1, -1)


@translates("CropAndResizeGradBoxes", static=[3])
def boxes_gradient(
    attrs: Attrs, grad: Tensor, images: Tensor, boxes: Tensor, owners: Static
) -> Tensor:
    """A point that lies on a pixel's centre has no slope. Float64 keeps the others off those."""
    grid = CropGrid(attrs, images.shape, boxes, owners, grad.shape[1:3], torch.float64)
    slopes = grid.by_box(grid.backward(grad, images.movedim(-1, 1).double(), 1))
    firsts, lasts = [], []
    for axis, (at, n, count) in enumerate(zip(grid.lines, grid.space, grid.crop)):
        slope = slopes[..., 1 - axis].sum(2 - axis) * (at != at.floor()) * (2 * (n - 1) / n)
        share = torch.linspace(0, 1, count, device=at.device) if count > 1 else 0.5
        firsts.append((slope * (1 - share)).sum(1))
        lasts.append((slope * share).sum(1))
    return torch.stack([*firsts, *lasts], 1).float()
