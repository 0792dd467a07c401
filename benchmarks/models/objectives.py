"""Generated inputs and targets, and the losses that several libraries share."""

import torch
import torch.nn.functional as F

from .architecture import Objective

CLASSES = 5
IGNORED = 255


def images(side, count=1, channels=3):
    return torch.rand(count, channels, side, side)


def volumes(side, count=1, channels=1):
    return torch.rand(count, channels, side, side, side)


def clips(side, frames=8):
    return torch.rand(1, 3, frames, side, side)


def class_map(x, classes=CLASSES):
    return torch.randint(classes, (len(x), *x.shape[2:]))


def partly_labelled(x):
    labels = class_map(x, CLASSES + 1)
    return labels.masked_fill_(labels == CLASSES, IGNORED)


def boxes(side, count):
    """As corners, with sides of 5% to 30% of the image's."""
    corners = torch.rand(count, 2) * 0.7 * side
    return torch.cat([corners, corners + (0.05 + 0.25 * torch.rand(count, 2)) * side], 1)


def box_masks(side, corners):
    places = torch.arange(side)
    columns, rows = (
        (places >= corners[:, axis, None]) & (places < corners[:, axis + 2, None])
        for axis in (0, 1)
    )
    return (rows[:, :, None] & columns[:, None, :]).view(torch.uint8)


def supervised(title, inputs, target, criterion):
    """`criterion(model(x), target(x))`, where `x` is `inputs(side)`."""

    def batch(side):
        x = inputs(side)
        return x, target(x)

    return Objective(title, batch, lambda model, x, y: criterion(model(x), y))


def one_label(x):
    return torch.randint(CLASSES, (len(x),))


def classifying(inputs=images):
    return supervised("cross-entropy", inputs, one_label, F.cross_entropy)


def two_images(side):
    """For a model with a batch norm after a global pool."""
    return images(side, 2)
