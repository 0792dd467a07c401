"""segmentation_models_pytorch: each decoder, and each of its losses."""

from ..architecture import Architecture
from ..objectives import CLASSES, IGNORED, class_map, images, partly_labelled, supervised

_ENCODER = "tu-mobilenetv3_small_100"


def _segmenter(kind, loss, side, *, tiny=64, count=1, binary=False, options=(), **loss_options):
    def network(side):
        import segmentation_models_pytorch as smp

        classes = 1 if binary else CLASSES
        return getattr(smp, kind)(_ENCODER, encoder_weights=None, classes=classes, **dict(options))

    def criterion(scores, labels):
        from segmentation_models_pytorch import losses

        return getattr(losses, loss)(**loss_options)(scores, labels)

    def target(x):
        if binary:
            return class_map(x, 2)[:, None].to(x.dtype)
        return partly_labelled(x) if "ignore_index" in loss_options else class_map(x)

    title = loss + ", ignored label" * ("ignore_index" in loss_options)
    objective = supervised(title, lambda side: images(side, count), target, criterion)
    note = "narrow decoder" if options else ""
    return Architecture(kind, "segmentation", network, objective, side, tiny, note)


_NARROW = {"decoder_channels": (64, 32, 16, 16, 8)}
ARCHITECTURES = [
    _segmenter("Unet", "DiceLoss", 2080, options=_NARROW, mode="multiclass", ignore_index=IGNORED),
    _segmenter("UnetPlusPlus", "JaccardLoss", 1632, options=_NARROW, mode="multiclass"),
    _segmenter("MAnet", "MCCLoss", 2048, binary=True, options=_NARROW),
    _segmenter("Linknet", "LovaszLoss", 2080, binary=True, mode="binary"),
    _segmenter(
        "FPN", "FocalLoss", 2528, mode="multiclass", ignore_index=IGNORED,
        options={"decoder_pyramid_channels": 64, "decoder_segmentation_channels": 32},
    ),
    _segmenter(
        "PSPNet", "SoftCrossEntropyLoss", 2304, count=2, smooth_factor=0.1, ignore_index=IGNORED
    ),
    _segmenter("PAN", "TverskyLoss", 1664, tiny=128, count=2, mode="multiclass"),
    _segmenter("DeepLabV3Plus", "SoftBCEWithLogitsLoss", 1344, count=2, binary=True),
    _segmenter(
        "UPerNet", "DiceLoss", 1696, count=2, options={"decoder_channels": 48}, mode="multiclass"
    ),
]  # fmt: skip
