"""Predicts in overlapping windows, with MONAI and with Dask. One result depends on a `halo`."""

import torch


def as_input(pixels):
    return pixels.permute(2, 0, 1)[None].float() / 255


def with_monai(model, pixels, window, halo, device):
    """Returns the logits. The slide and the result stay in host memory, and a window moves."""
    from monai.inferers import sliding_window_inference

    # MONAI blends windows. With these weights a window's halo counts only at the slide's border.
    profile = torch.full([window], 1e-10)
    profile[halo:-halo] = 1
    return sliding_window_inference(
        as_input(torch.from_numpy(pixels)), window, 1, model, overlap=2 * halo / window,
        roi_weight_map=torch.outer(profile, profile)[None, None], sw_device=device, device="cpu",
    )  # fmt: skip


def with_dask(predict, pixels, window, halo, dtype):
    """Returns a lazy array of what `predict` makes of each window, with one value per pixel."""
    import dask.array

    size = window - 2 * halo
    return dask.array.map_overlap(
        lambda block: predict(as_input(torch.from_numpy(block.copy()))).cpu().numpy(),
        dask.array.asarray(pixels).rechunk((size, size, 3)), depth=(halo, halo, 0),
        boundary="none", drop_axis=2, dtype=dtype, meta=pixels[:0, :0, 0].astype(dtype),
    )  # fmt: skip
