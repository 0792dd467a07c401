"""What rules must do differently on a GPU: never wait for a tile, and mind the layouts."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from harness import check, in_layout, randn, tiled
from torchvision.ops import roi_align

from fullres.dispatch.pytorch import torch_private
from fullres.ops.aten import pooling, resample

INDEXING = {
    "subscript": lambda x, rows: x[rows],
    "assignment": lambda x, rows: x.index_put([rows], x[: len(rows)]),
    "gather": lambda x, rows: x.gather(0, rows[:, None].expand(-1, 8)),
    "scatter": lambda x, rows: x.index_add(0, rows, x[: len(rows)]),
    "mask": lambda x, rows: x[x > 0],
    "fill": lambda x, rows: x.masked_fill(x > 0, x[0, 0]),
    "boxes": lambda x, rows: roi_align(x.view(32, 1, 8, 8), x[:9, :5].abs().round(), 2),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", INDEXING)
def test_the_host_waits_no_more_often_for_more_tiles(name):
    x, rows = randn(256, 8, device="cuda"), torch.arange(0, 256, 2, device="cuda")

    def waits(tile):
        with tiled(tile, device="cuda"), warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                INDEXING[name](x * 2, rows).sum().item()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("synchronizing" in str(warning.message) for warning in seen)

    assert 0 < waits(512) <= waits(4096) + 1


@pytest.mark.gpu
def test_a_padded_average_pool_never_runs_backward_in_channels_last(monkeypatch):
    layouts, build = [], pooling._in_standard_layout

    def watched(op):
        def kernel(grad, x, *options):
            layouts.append(torch_private.suggests_channels_last(x))
            return op(grad, x, *options)

        return build(kernel)

    monkeypatch.setattr(pooling, "_in_standard_layout", watched)
    weight = in_layout(randn(4, 4, 1, 1), "channels_last")
    check(
        lambda x, w: F.conv2d(F.avg_pool2d(x, 3, 1, 1), w), randn(2, 4, 12, 12), weight,
        ops="avg_pool2d_backward", tile=2000, device="cuda",
    )  # fmt: skip
    assert layouts
    assert not any(layouts)


@pytest.mark.parametrize("factors", [(2, 2, 2), (1, 4, 2), (8, 1, 1)])
@pytest.mark.parametrize("mode", ["nearest", "linear", "bilinear", "bicubic", "trilinear"])
def test_doubling_with_one_kernel_per_tile(mode, factors, monkeypatch, device):
    monkeypatch.setattr(resample, "_is_one_kernel", lambda *args: True)  # on a CPU too
    rank = {"linear": 1, "trilinear": 3}.get(mode, 2)
    x = randn(1, 2, *[11, 9, 5][:rank])
    x.view(-1)[x.numel() // 3] = torch.inf
    check(
        lambda t: F.interpolate(t, scale_factor=factors[:rank], mode=mode), x,
        ops=f"upsample_{mode}{rank}d upsample_{mode}{rank}d_backward", tile=x.nbytes // 2,
        device=device,
    )  # fmt: skip
