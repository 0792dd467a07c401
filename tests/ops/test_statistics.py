"""Statistics of all elements equal plain PyTorch's, and never hold the elements whole."""

from contextlib import nullcontext

import pytest
import torch
from harness import check, is_virtual, randn, tiled

from fullres.dispatch.execute import quantile
from fullres.ops.aten import histogram, order_statistics

SHAPE = 3, 20, 31


@pytest.fixture(autouse=True)
def lines_are_long(monkeypatch):
    for module in quantile, order_statistics:
        monkeypatch.setattr(module, "LONG_LINE", 100)


def sample(kind):
    torch.manual_seed(0)
    x = randn(*SHAPE)
    if kind == "odd":
        x.view(-1)[:900:9] = torch.tensor(
            [torch.inf, -torch.inf, -0.0, 0.0, 5e-324] * 20, dtype=x.dtype
        )
    if kind == "nan":
        x[0], x[1, 3, ::4] = torch.nan, -torch.nan
    if kind == "ties":
        return x.round()
    if kind == torch.int64:
        return (x * 2**60).long()
    if isinstance(kind, torch.dtype):
        return (x * 30 if kind.is_signed else x.abs() * 30).to(kind)
    return x


def assert_streams(function, x, op, device="cpu", rtol=0):
    want = function(x := x.to(device))
    with tiled(x.nbytes // 5, device=device) as run:
        got = function(lazy := x.clone())
        assert is_virtual(lazy)
    assert op in run.report().ops_tiled
    torch.testing.assert_close(got, want, rtol=rtol, atol=0, equal_nan=True)


FLOATS = ["plain", "odd", "nan", "ties", torch.float32]
TYPES = [*FLOATS, torch.bfloat16, torch.uint8, torch.int16, torch.int64]


@pytest.mark.parametrize("kind", TYPES, ids=str)
@pytest.mark.parametrize("name", ["median", "nanmedian"])
def test_the_median(name, kind, device):
    op = getattr(torch, name)

    def medians(x):
        long, short = op(x.flatten(1), 1), op(x, 0, keepdim=True)
        # A GPU may give any of equal elements, and so may a CPU for a line that is all NaN.
        places = [long.indices[1:], short.indices] if x.is_cpu else []
        return op(x.mT), long.values, short.values, places

    assert_streams(medians, sample(kind), name, device)


@pytest.mark.parametrize("k", [1, 300, 620])
def test_kthvalue(k):
    assert_streams(lambda x: x.flatten(1).T.kthvalue(k, 0), sample("plain"), "kthvalue")


def test_a_median_has_its_gradient():
    check(
        lambda x: (x.median(), x.flatten(1).median(1)[0], x.median(0)[0]),
        sample("ties"), ops="median", tile=4096,
    )  # fmt: skip


@pytest.mark.parametrize("kind", FLOATS, ids=str)
@pytest.mark.parametrize("op", [torch.quantile, torch.nanquantile])
def test_quantiles(op, kind, device):
    def quantiles(x):
        shares = torch.tensor([0, 0.01, 0.5, 0.998, 1], dtype=x.dtype, device=device)
        return op(x, 0.3, keepdim=True), op(x.flatten(1), shares, dim=-1)

    # Older PyTorch rounds the rank to that type.
    rtol = 1e-5 if kind is torch.float32 and torch.__version__ < "2.14" else 0
    assert_streams(quantiles, sample(kind), "order_statistics", device, rtol)


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
@pytest.mark.parametrize("how", ["lower", "higher", "nearest", "midpoint"])
def test_the_ways_to_interpolate(how, mode):
    def of(x):
        with mode():
            return x.quantile(0.37, interpolation=how)

    assert_streams(of, sample(torch.float32), "order_statistics")


@pytest.mark.parametrize("weights", [None, torch.float32, torch.float64, torch.int32], ids=str)
@pytest.mark.parametrize("least", [0, 300])
def test_bincount(weights, least, device):
    def counts(x):
        return x.flatten().bincount(weights and (x % 5).to(weights).flatten(), least)

    assert_streams(counts, sample(torch.uint8), "bincount", device)


@pytest.mark.parametrize("kind", ["plain", "ties", torch.float32], ids=str)
def test_histc(kind, device):
    def counts(x):
        return x.histc(17), x.histc(8, -1, 2), (x * 0 + 3).histc(4)

    assert_streams(counts, sample(kind), "histc", device)


@pytest.mark.parametrize("kind", [*TYPES, torch.bool, torch.uint16], ids=str)
def test_unique(kind, monkeypatch):
    monkeypatch.setattr(histogram, "_ROOM", (16, 300))  # So some kinds outgrow one, some both.

    def distinct(x):
        values, inverse, counts = x.unique(return_inverse=True, return_counts=True)
        return x.unique(), values, counts, inverse.where(x == x, 0)

    assert_streams(distinct, sample(kind), "_unique2")


@pytest.mark.parametrize(
    ("kind", "function"),
    [
        (torch.int16, lambda x: x.flatten().bincount()),
        ("nan", lambda x: x.histc(5)),
        ("plain", lambda x: x.quantile(1.5)),
        (torch.uint8, lambda x: x.quantile(0.5)),
        ("plain", lambda x: x.quantile(0.5, interpolation="cubic")),
    ],
)
def test_what_pytorch_refuses(kind, function):
    with pytest.raises(RuntimeError) as plain:
        function(sample(kind))
    with tiled(512), pytest.raises(RuntimeError) as caught:
        function(sample(kind).clone())
    assert str(caught.value) == str(plain.value).replace("-nan", "nan")
