"""torchvision: classifiers, segmenters, detectors with their own losses, video and flow."""

import torch
import torch.nn.functional as F

from ..architecture import Architecture, Objective
from ..objectives import (
    CLASSES,
    IGNORED,
    box_masks,
    boxes,
    classifying,
    clips,
    images,
    partly_labelled,
    supervised,
    two_images,
)

_WIDTH = 64  # of the detectors' pyramids and heads
_JOINTS = 17
_NARROW = f"MobileNetV3 backbone, heads of {_WIDTH} channels"


def _named(name, **options):
    def network(side):
        from torchvision.models import get_model

        return get_model(name, weights=None, **options)

    return network


def _classifier(name, side, note="", **options):
    network = _named(name, num_classes=CLASSES, **options)
    return Architecture(name, "classification", network, classifying(), side, note=note)


def _segmenter(name, side, **options):
    def criterion(outputs, labels):
        return sum(F.cross_entropy(y, labels, ignore_index=IGNORED) for y in outputs.values())

    network = _named(name, num_classes=CLASSES, weights_backbone=None, **options)
    objective = supervised("cross-entropy, ignored label", two_images, partly_labelled, criterion)
    return Architecture(name, "segmentation", network, objective, side)


def _detecting(count=12, *, masks=False, joints=False):
    def batch(side):
        target = {"boxes": boxes(side, count), "labels": torch.randint(1, CLASSES, (count,))}
        if masks:
            target["masks"] = box_masks(side, target["boxes"])
        if joints:
            first, last = target["boxes"][:, None].split(2, -1)
            places = first + (last - first) * torch.rand(count, _JOINTS, 2)
            # The model refuses any other type, also when it runs in float64.
            target["keypoints"] = F.pad(places, (0, 1), value=1).type(torch.FloatTensor)
        return images(side), target

    return Objective("its own", batch, lambda model, x, y: sum(model(list(x), [y]).values()))


def _pyramid():
    """Strides 4 to 64."""
    from torchvision.models import mobilenet_v3_large
    from torchvision.models.detection.backbone_utils import BackboneWithFPN

    levels = {"3": "0", "6": "1", "12": "2", "15": "3"}
    return BackboneWithFPN(mobilenet_v3_large().features[:16], levels, [24, 40, 112, 160], _WIDTH)


def _one_stage(kind):
    def network(side):
        from torchvision.models import detection

        return getattr(detection, kind)(_pyramid(), CLASSES, min_size=side, max_size=side)

    return network


def _two_stage(kind, side, **heads):
    from torchvision.models import detection

    return getattr(detection, kind)(
        _pyramid(), min_size=side, max_size=side, box_batch_size_per_image=64,
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(1024, CLASSES), **heads,
    )  # fmt: skip


def _mask_rcnn(side):
    from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor

    head, predictor = MaskRCNNHeads(_WIDTH, [_WIDTH] * 4, 1), MaskRCNNPredictor(_WIDTH, _WIDTH, 5)
    return _two_stage("MaskRCNN", side, mask_head=head, mask_predictor=predictor)


def _keypoint_rcnn(side):
    from torchvision.models.detection.keypoint_rcnn import KeypointRCNNHeads, KeypointRCNNPredictor

    head, predictor = (
        KeypointRCNNHeads(_WIDTH, [_WIDTH] * 4),
        KeypointRCNNPredictor(_WIDTH, _JOINTS),
    )
    return _two_stage("KeypointRCNN", side, keypoint_head=head, keypoint_predictor=predictor)


def _swin3d(side):
    from torchvision.models.video import SwinTransformer3d

    return SwinTransformer3d([2, 4, 4], 48, [2, 2, 2], [3, 6, 12], [8, 7, 7], num_classes=CLASSES)


def _flow_batch(side):
    flow, valid = torch.randn(1, 2, side, side), torch.rand(1, side, side) < 0.9
    return images(side), images(side), flow, valid


def _flow_loss(model, first, second, flow, valid):
    estimates = model(first, second, num_flow_updates=3)
    errors = [(estimate - flow).abs().sum(1)[valid].mean() for estimate in estimates]
    return sum(0.8**age * error for age, error in enumerate(reversed(errors)))


ARCHITECTURES = [
    _classifier("resnet50", 1344),
    _classifier("densenet121", 1120),
    _classifier("shufflenet_v2_x1_0", 2816, "channel shuffle"),
    _classifier("efficientnet_b0", 1344, "stochastic depth"),
    _classifier("regnet_y_400mf", 2176, "grouped convolutions"),
    _classifier("squeezenet1_1", 2752, "`ceil_mode` pools, dropout on a feature map"),
    _classifier("convnext_tiny", 1216, "layer scale"),
    _classifier("swin_t", 1216, "shifted windows"),
    _segmenter("lraspp_mobilenet_v3_large", 1184),
    _segmenter("deeplabv3_mobilenet_v3_large", 1136, aux_loss=True),
    Architecture(
        "RetinaNet", "detection", _one_stage("RetinaNet"), _detecting(), 1632, 64, _NARROW
    ),
    Architecture("FCOS", "detection", _one_stage("FCOS"), _detecting(), 1600, 128, _NARROW),
    Architecture(
        "MaskRCNN", "instance segmentation", _mask_rcnn, _detecting(masks=True), 1824, note=_NARROW
    ),
    Architecture(
        "KeypointRCNN", "keypoints", _keypoint_rcnn, _detecting(joints=True), 1824, note=_NARROW
    ),
    Architecture(
        "SwinTransformer3d", "video", _swin3d, classifying(clips), 800, 56,
        "3D windows; 6 blocks from width 48",
    ),
    Architecture(
        "raft_small", "optical flow", _named("raft_small"),
        Objective("L1 over valid pixels", _flow_batch, _flow_loss), 1000, 128,
        "all-pairs correlation, `grid_sample`; 3 updates",
    ),
]  # fmt: skip
