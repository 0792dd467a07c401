"""transformers: models built from small configurations, with the losses that they compute."""

import torch
import torch.nn.functional as F

from ..architecture import Architecture, Objective
from ..objectives import (
    CLASSES,
    box_masks,
    boxes,
    clips,
    images,
    one_label,
    partly_labelled,
    two_images,
)

_OBJECTS = 12
_JOINTS = 17
_VIT = {"hidden_size": 96, "num_hidden_layers": 4, "num_attention_heads": 3}
_DETR = {
    "d_model": 64, "encoder_layers": 2, "decoder_layers": 2, "encoder_ffn_dim": 128,
    "decoder_ffn_dim": 128, "num_queries": 30, "num_labels": CLASSES,
}  # fmt: skip


def _config(family, **options):
    import transformers

    return getattr(transformers, f"{family}Config")(**options)


def _model(family, head, configure):
    """`configure(side)` gives the options."""

    def network(side):
        import transformers

        return getattr(transformers, family + head)(_config(family, **configure(side)))

    return network


def _backbone(stages):
    return _config(
        "ResNet", embedding_size=16, hidden_sizes=[32, 64, 128, 256], depths=[1, 1, 1, 1],
        out_indices=stages,
    )  # fmt: skip


def _own(inputs, **targets):
    """Each keyword makes, from the input, the model's argument of that name."""

    def batch(side):
        x = inputs(side)
        return x, {name: make(x) for name, make in targets.items()}

    return Objective("its own", batch, lambda model, x, named: model(x, **named).loss)


def _regressing(title, criterion, output, shape):
    """For models that compute no loss. `shape(side)` is that of the target."""
    return Objective(
        title,
        lambda side: (images(side), torch.rand(shape(side))),
        lambda model, x, y: criterion(getattr(model(x), output), y),
    )


def _objects(x):
    first, last = boxes(1, _OBJECTS).split(2, 1)
    centred = torch.cat([(first + last) / 2, last - first], 1)
    return [{"class_labels": torch.randint(CLASSES, (_OBJECTS,)), "boxes": centred}]


def _instances(x):
    return [box_masks(x.shape[-1], boxes(x.shape[-1], _OBJECTS)).to(x.dtype)]


def _frames(side):
    return clips(side).transpose(1, 2).contiguous()


def _hidden_tubes(x):
    patches = (x.shape[-1] // 16) ** 2
    return (torch.randperm(patches) >= patches // 4).repeat(x.shape[1] // 2)[None]


ARCHITECTURES = [
    Architecture(
        "Segformer", "segmentation",
        _model("Segformer", "ForSemanticSegmentation", lambda side: {"num_labels": CLASSES}),
        _own(two_images, labels=partly_labelled), 1152, note="B0",
    ),
    Architecture(
        "Mask2Former", "instance segmentation",
        _model("Mask2Former", "ForUniversalSegmentation", lambda side: {
            "backbone_config": _backbone([1, 2, 3, 4]), "feature_size": 64, "hidden_dim": 64,
            "mask_feature_size": 64, "encoder_layers": 1, "decoder_layers": 3, "num_queries": 30,
            "encoder_feedforward_dim": 128, "dim_feedforward": 128, "num_labels": CLASSES,
            "train_num_points": 1024,
        }),
        _own(images, mask_labels=_instances,
             class_labels=lambda x: [torch.randint(CLASSES, (_OBJECTS,))]),
        2880, note="masked attention, matching on sampled points; width 64",
    ),
    Architecture(
        "Detr", "detection",
        _model("Detr", "ForObjectDetection", lambda side: {
            **_DETR, "backbone_config": _backbone([4]), "attention_dropout": 0.1,
        }),
        _own(images, labels=_objects), 1952, 128, "global attention with dropout; width 64",
    ),
    Architecture(
        "DeformableDetr", "detection",
        _model("DeformableDetr", "ForObjectDetection", lambda side: {
            **_DETR, "backbone_config": _backbone([2, 3, 4]),
        }),
        _own(images, labels=_objects), 2880, 128, "deformable attention; width 64",
    ),
    Architecture(
        "VitPose", "keypoints",
        _model("VitPose", "ForPoseEstimation", lambda side: {
            "backbone_config": _config(
                "VitPoseBackbone", **_VIT, image_size=[side, side], out_indices=[4]
            ),
            "num_labels": _JOINTS, "attn_implementation": "eager",
        }),
        _regressing("MSE", F.mse_loss, "heatmaps", lambda s: (1, _JOINTS, s // 4, s // 4)),
        1344, note="global attention, as whole matrices; 4 blocks of width 96",
    ),
    Architecture(
        "Swin2SR", "super-resolution",
        _model("Swin2SR", "ForImageSuperResolution", lambda side: {
            "embed_dim": 60, "depths": [2, 2], "num_heads": [6, 6], "image_size": side,
            "upsampler": "pixelshuffledirect",
        }),
        _regressing("L1", F.l1_loss, "reconstruction", lambda s: (1, 3, 2 * s, 2 * s)),
        336, 32, "shifted windows, cosine attention; 4 blocks of width 60",
    ),
    Architecture(
        "GLPN", "depth",
        _model("GLPN", "ForDepthEstimation", lambda side: {"decoder_hidden_size": 16}),
        _own(images, labels=lambda x: (10 * torch.rand_like(x[:, 0]) - 1).relu()), 1280,
        note="loss over a mask of valid pixels; decoder of width 16",
    ),
    Architecture(
        "Beit", "classification",
        _model("Beit", "ForImageClassification", lambda side: {
            **_VIT, "intermediate_size": 384, "image_size": side, "num_labels": CLASSES,
            "use_relative_position_bias": True,
        }),
        _own(images, labels=one_label), 1280,
        note="global attention with a bias per pair; 4 blocks of width 96",
    ),
    Architecture(
        "VideoMAE", "video",
        _model("VideoMAE", "ForPreTraining", lambda side: {
            **_VIT, "intermediate_size": 384, "image_size": side, "num_frames": 8,
            "decoder_hidden_size": 48, "decoder_num_attention_heads": 3,
            "decoder_num_hidden_layers": 2, "decoder_intermediate_size": 192,
            "attn_implementation": "eager",
        }),
        _own(_frames, bool_masked_pos=_hidden_tubes), 784,
        note="masked pre-training; 4 blocks of width 96",
    ),
    Architecture(
        "Timesformer", "video",
        _model("Timesformer", "ForVideoClassification", lambda side: {
            **_VIT, "intermediate_size": 384, "image_size": side, "num_labels": CLASSES,
        }),
        _own(_frames, labels=one_label), 784,
        note="attention over time, then space; 4 blocks of width 96",
    ),
]  # fmt: skip
