"""The architectures, by library. Each imports its library only when it is built."""

from . import (
    all_pairs,
    from_keras,
    from_monai,
    from_smp,
    from_timm,
    from_torchvision,
    from_transformers,
)

ALL_PAIRS, KERAS = "all-pairs", "keras"
GROUPS = {
    "torchvision": from_torchvision.ARCHITECTURES,
    "timm": from_timm.ARCHITECTURES,
    "monai": from_monai.ARCHITECTURES,
    "smp": from_smp.ARCHITECTURES,
    "transformers": from_transformers.ARCHITECTURES,
    KERAS: from_keras.ARCHITECTURES,
    ALL_PAIRS: all_pairs.ARCHITECTURES,
}
CATALOGUE = {f"{group}.{entry.name}": entry for group in GROUPS for entry in GROUPS[group]}
# What each group imports, and the distribution whose version its figures belong to.
LIBRARIES = {
    "torchvision": ("torchvision", "torchvision"),
    "timm": ("timm", "timm"),
    "monai": ("monai", "monai"),
    "smp": ("segmentation_models_pytorch", "segmentation-models-pytorch"),
    "transformers": ("transformers.modeling_utils", "transformers"),
    KERAS: ("numpy", "keras"),  # TensorFlow would not survive the fork
    ALL_PAIRS: ("torchvision", "torchvision"),
}


def group_of(name):
    return name.partition(".")[0]
