"""Segments grey matter in the MNI152 template (ICBM 2009a, McGill), as nilearn ships it.

As a script it trains on the whole volume at 1 mm, and knows nothing of budgets.
"""

from importlib.util import find_spec
from pathlib import Path

import torch
from monai import transforms
from monai.data import DataLoader, Dataset
from monai.losses import DiceCELoss
from monai.networks.nets import UNet

KEYS = ["image", "label"]


def template():
    folder = Path(find_spec("nilearn").origin).parent / "datasets/data"
    name = "mni_icbm152_{}_tal_nlin_sym_09a_converted.nii.gz"
    return {"image": folder / name.format("t1"), "label": folder / name.format("gm")}


def volumes(files, dtype):
    steps = transforms.Compose(
        [
            transforms.LoadImaged(KEYS, ensure_channel_first=True),
            transforms.Orientationd(KEYS, "LPS", labels=(("L", "R"), ("P", "A"), ("I", "S"))),
            transforms.ScaleIntensityd(KEYS),
            transforms.AsDiscreted("label", threshold=0.5),
            transforms.RandFlipd(KEYS, prob=0.5, spatial_axis=0),
            transforms.DivisiblePadd(KEYS, 4),
            transforms.CastToTyped(KEYS, dtype),
        ]
    )
    return DataLoader(Dataset([files], steps.set_random_state(0)))


def train(loader, channels, dtype, epochs):
    model = UNet(3, 1, 2, channels, (2, 2), num_res_units=1, bias=False).to(dtype)
    steps, losses = torch.optim.Adam(model.parameters(), 1e-2, eps=1e-3), []
    criterion = DiceCELoss(to_onehot_y=True, softmax=True)
    for _ in range(epochs):
        for batch in loader:
            steps.zero_grad()
            loss = criterion(model(batch["image"]), batch["label"])
            loss.backward()
            steps.step()
            losses.append(loss.item())
    return model, losses


if __name__ == "__main__":
    torch.manual_seed(0)
    print(*train(volumes(template(), torch.float32), (16, 32, 64), torch.float32, 2)[1])
