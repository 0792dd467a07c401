"""The matrices that detectors build between a thousand objects and all their candidates.

The predictions themselves are the parameters, so that nothing else takes memory.
"""

import torch
import torch.nn.functional as F
from torch import nn

from ..architecture import Architecture, Objective
from ..objectives import box_masks, boxes

OBJECTS = 1000


def _predictions(make):
    return lambda side: nn.ParameterList([make(side)])


def _candidates(side):
    return boxes(side, (side // 8) ** 2)


def _objects(side):
    return (boxes(side, OBJECTS),)


def _assigned(model, objects):
    from torchvision.models.detection._utils import Matcher
    from torchvision.ops import box_iou, generalized_box_iou_loss

    matches = Matcher(0.7, 0.3, allow_low_quality_matches=True)(box_iou(objects, model[0].detach()))
    found = matches >= 0
    return generalized_box_iou_loss(model[0][found], objects[matches[found]], "mean")


def _cheapest(model, objects):
    from torchvision.ops import generalized_box_iou

    costs = torch.cdist(model[0], objects, p=1) / objects.max()
    costs = costs - generalized_box_iou(model[0], objects)
    return costs.topk(4, dim=0, largest=False).values.mean()


def _overlapping(model, objects):
    from torchvision.ops import complete_box_iou

    return 1 - complete_box_iou(objects, model[0]).amax(1).mean()


def _instances(side):
    objects = boxes(side, OBJECTS)
    return objects, box_masks(side, objects)


def _mask_targets(model, objects, masks):
    """The masks are resized and padded with their image, and so are never the user's own."""
    from torchvision.models.detection.roi_heads import maskrcnn_loss

    masks = F.interpolate(masks[:, None].float(), scale_factor=2)[:, 0].byte()
    chosen = torch.arange(len(model[0])) * 7 % OBJECTS
    labels = torch.zeros(OBJECTS, dtype=torch.int64)
    return maskrcnn_loss(model[0], [2 * objects[chosen]], [masks], [labels], [chosen])


def _pairs(name, title, loss, side, note):
    objective = Objective(title, _objects, loss)
    return Architecture(name, "matching", _predictions(_candidates), objective, side, 64, note)


ARCHITECTURES = [
    _pairs("box_iou", "GIoU", _assigned, 2816, "`Matcher`, as in RPN and RetinaNet"),
    _pairs("generalized_box_iou", "lowest costs", _cheapest, 1600, "with `cdist` and `topk`"),
    _pairs("complete_box_iou", "best CIoU", _overlapping, 1664, "gradients through every pair"),
    Architecture(
        "maskrcnn_loss", "mask targets", _predictions(lambda side: torch.randn(128, 1, 28, 28)),
        Objective("its own", _instances, _mask_targets), 400, 16,
        "`roi_align` on a mask per object, resized to twice the side",
    ),
]  # fmt: skip
