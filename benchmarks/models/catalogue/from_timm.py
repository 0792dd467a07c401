"""timm: one small classifier for each kind of block."""

from ..architecture import Architecture
from ..objectives import CLASSES, classifying, images


def _classifier(name, side, note, *, tiny=64, sized=False, count=1, fused=True, **options):
    def network(side):
        import timm

        timm.layers.set_fused_attn(fused)
        size = {"img_size": side} if sized else {}
        return timm.create_model(name, num_classes=CLASSES, **size, **options)

    objective = classifying(lambda side: images(side, count))
    return Architecture(name, "classification", network, objective, side, tiny, note)


ARCHITECTURES = [
    _classifier(
        "vit_tiny_patch16_224", 1040, "global attention, as whole matrices", sized=True, fused=False
    ),
    _classifier("pvt_v2_b0", 928, "fused global attention over pooled keys", count=4),
    # With one image, plain PyTorch gives this model wrong gradients: see docs/models.md.
    _classifier("xcit_nano_12_p16_224", 1456, "attention across channels", count=2),
    _classifier("efficientvit_b0", 2368, "linear attention"),
    _classifier("mobilevitv2_050", 1600, "separable attention"),
    _classifier("maxvit_pico_rw_256", 896, "block and grid attention", sized=True),
    _classifier("eca_halonext26ts", 1280, "overlapping windows", tiny=256, sized=True),
    _classifier("coat_lite_tiny", 1408, "factorised attention", sized=True),
    _classifier("edgenext_xx_small", 2752, "split depthwise blocks"),
    _classifier("poolformer_s12", 1632, "pools as mixers, group norm"),
    _classifier("convnextv2_atto", 1824, "global response norm"),
    _classifier("mambaout_femto", 1504, "gated blocks, channels last"),
    _classifier("hrnet_w18_small", 1920, "parallel resolutions"),
    _classifier("ghostnetv2_100", 1152, "sliced channels, resized gates", count=2),
    _classifier("resnest14d", 1152, "split attention", count=2),
    _classifier("nf_regnet_b0", 2048, "standardised weights, no norms"),
]
