"""MONAI: volumes, with MONAI's own losses."""

import torch

from ..architecture import Architecture, Objective
from ..objectives import class_map, classifying, images, supervised, volumes

_ORGANS = 3
_SEGMENTS = {"spatial_dims": 3, "in_channels": 1, "out_channels": _ORGANS}


def _net(kind, sized=False, **options):
    def network(side):
        from monai.networks import nets

        return getattr(nets, kind)(**options, **({"img_size": side} if sized else {}))

    return network


def _loss(kind, **options):
    def criterion(*tensors):
        from monai import losses

        return getattr(losses, kind)(**options)(*tensors)

    return criterion


def _segmenter(kind, loss, side, note, tiny=16, **options):
    activation = {"use_softmax" if loss == "FocalLoss" else "softmax": True}
    criterion = _loss(loss, to_onehot_y=True, **activation)
    objective = supervised(loss, volumes, lambda x: class_map(x, _ORGANS)[:, None], criterion)
    network = _net(kind, **_SEGMENTS, **options)
    return Architecture(kind, "3D segmentation", network, objective, side, tiny, note)


def _registration_loss(model, moving, fixed):
    moved, field = model(moving, fixed)
    similarity = _loss("LocalNormalizedCrossCorrelationLoss")(moved, fixed)
    return similarity + _loss("DiffusionLoss")(field)


def _restormer(side):
    from monai.networks.nets.restormer import Restormer

    return Restormer(dim=16, num_blocks=(1, 1, 1), heads=(1, 2, 2), num_refinement_blocks=1)


def _voxelmorph(side):
    from monai.networks.nets import VoxelMorph, VoxelMorphUNet

    backbone = VoxelMorphUNet(3, 2, 8, (8, 16, 16, 16), (8,))
    return VoxelMorph(backbone, integration_steps=2)


ARCHITECTURES = [
    _segmenter(
        "UNet", "DiceLoss", 280, "residual units, PReLU; from width 8",
        channels=(8, 16, 32, 64), strides=(2, 2, 2), num_res_units=2,
    ),
    _segmenter("SegResNet", "DiceFocalLoss", 176, "group norm, trilinear upsampling"),
    _segmenter(
        "DynUNet", "DiceCELoss", 184, "nnU-Net's network; from width 8", kernel_size=[3] * 4,
        strides=[1, 2, 2, 2], upsample_kernel_size=[2] * 3, filters=[8, 16, 32, 64],
    ),
    _segmenter(
        "AttentionUnet", "TverskyLoss", 160, "attention gates, dropout; from width 8",
        channels=(8, 16, 32), strides=(2, 2), dropout=0.1,
    ),
    _segmenter(
        "MedNeXt", "GeneralizedDiceLoss", 140, "depthwise 3D convolutions; from width 8",
        init_filters=8, blocks_down=(1, 1), blocks_bottleneck=1, blocks_up=(1, 1),
    ),
    _segmenter(
        "UNETR", "FocalLoss", 176, "global attention; widths 8 and 96", 32, sized=True,
        feature_size=8, hidden_size=96, mlp_dim=192, num_heads=3,
    ),
    _segmenter(
        "SwinUNETR", "DiceCELoss", 96, "shifted 3D windows; width 24", 64, feature_size=24
    ),
    Architecture(
        "DenseNet", "3D classification",
        _net("DenseNet", spatial_dims=3, in_channels=1, out_channels=5, init_features=16,
             growth_rate=8, block_config=(3, 4, 4)),
        classifying(volumes), 384, 32, "11 layers, growth 8",
    ),
    Architecture(
        "VoxelMorph", "3D registration", _voxelmorph,
        Objective("local correlation, diffusion", lambda s: (volumes(s), volumes(s)),
                  _registration_loss),
        192, 16, "warps a volume; from width 8",
    ),
    Architecture(
        "Restormer", "restoration", _restormer,
        supervised("SSIMLoss", images, torch.rand_like, _loss("SSIMLoss", spatial_dims=2)),
        512, 32, "pixel shuffles, attention across channels; from width 16",
    ),
]  # fmt: skip
