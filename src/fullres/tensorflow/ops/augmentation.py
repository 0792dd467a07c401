"""The ops behind augmentation layers: projective transforms, contrast and colour."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ...ops.registry import aten
from .registry import Attrs, Static, expect, integers, translates

_MODES, _ZEROS = {"BILINEAR": 0, "NEAREST": 1}, 0
_NOWHERE = -3.0  # in pixels, far enough outside an image to touch none of it


def _folded(mode: str, at: Tensor, length: int) -> Tensor:
    """Return where a coordinate outside the image reads it. The formulas are TensorFlow's."""
    last = length - 1
    if mode == "CONSTANT":
        return at
    if mode == "REFLECT" and last:
        period = 2 * length
        below, above = at + period * (-at / period).trunc(), at - period * (at / period).trunc()
        below = torch.where(below < -length, below + period, -below - 1)
        above = torch.where(above >= length, period - above - 1, above)
    elif mode == "WRAP" and last:
        below, above = at + length * ((-at / last).trunc() + 1), at - length * (at / last).trunc()
    else:
        below = above = at
    return torch.where(at < 0, below, torch.where(at > last, above, at)).clamp(0, last)


@translates("ImageProjectiveTransformV2", static=[2])
@translates("ImageProjectiveTransformV3", static=[2, 3])
def projective_transform(
    attrs: Attrs, images: Tensor, transforms: Tensor, size: Static, fill: Static | None = None
) -> Tensor:
    """TensorFlow places and blends the pixels in float32, whatever their type."""
    expect(images.dim() == 4 and images.numel() and size.min() > 0, "it is empty")
    expect(transforms.shape in ((1, 8), (len(images), 8)), "its transforms do not suit the batch")
    expect(images.is_floating_point(), "it would round integers")
    mode, filling = _MODES[attrs["interpolation"]], attrs["fill_mode"]
    y, x = (torch.arange(n, dtype=torch.float32, device=images.device) for n in integers(size))
    y, t = y[:, None], transforms[:, :, None, None].unbind(1)
    scale, points = t[6] * x + t[7] * y + 1, []
    for (a, b, c), n in ((t[:3], images.shape[2]), (t[3:6], images.shape[1])):
        at = _folded(filling, (a * x + b * y + c) / scale, n)
        at = (at.abs() + 0.5).floor() * at.sign() if attrs["interpolation"] == "NEAREST" else at
        points.append((2 * at.masked_fill(scale == 0, _NOWHERE) + 1) / n - 1)
    grid = torch.stack(points, -1).expand(len(images), -1, -1, -1)
    planes = images.movedim(-1, 1).to(torch.promote_types(images.dtype, torch.float32))

    def sampled(planes: Tensor) -> Tensor:
        return aten.grid_sampler_2d(planes, grid.to(planes.dtype), mode, _ZEROS, False)

    result = sampled(planes)
    if fill is not None and fill.item():
        result = result + fill.item() * (1 - sampled(torch.ones_like(planes[:, :1])))
    return result.to(images.dtype).movedim(1, -1)


@translates("AdjustContrastv2")
def adjust_contrast(attrs: Attrs, images: Tensor, factor: Tensor) -> Tensor:
    expect(images.dim() >= 3 and images.numel() and not factor.dim(), "its shapes are unusual")
    planes = images.movedim(-1, -3)
    mean = planes.mean([-2, -1], keepdim=True)
    return ((planes - mean) * factor + mean).movedim(-3, -1)


def _to_hsv(red: Tensor, green: Tensor, blue: Tensor) -> list[Tensor]:
    value = torch.maximum(torch.maximum(red, green), blue)
    spread = value - torch.minimum(torch.minimum(red, green), blue)
    unit = 1 / (6 * spread)
    others = torch.where(green == value, unit * (blue - red) + 2 / 6, unit * (red - green) + 4 / 6)
    hue = torch.where(spread > 0, torch.where(red == value, unit * (green - blue), others), 0)
    return [torch.where(hue < 0, hue + 1, hue), torch.where(value > 0, spread / value, 0), value]


def _to_rgb(hue: Tensor, saturation: Tensor, value: Tensor) -> list[Tensor]:
    sixths = 6 * hue
    pure = (sixths - 3).abs() - 1, 2 - (sixths - 2).abs(), 2 - (sixths - 4).abs()
    return [(1 - saturation + saturation * each.clamp(0, 1)) * value for each in pure]


def _by_colour(convert: Callable[..., list[Tensor]], attrs: Attrs, images: Tensor) -> Tensor:
    expect(images.shape[-1:] == (3,), "it has no three channels")
    return torch.stack(convert(*images.unbind(-1)), -1)


translates("RGBToHSV")(partial(_by_colour, _to_hsv))
translates("HSVToRGB")(partial(_by_colour, _to_rgb))
