"""A large image stays in its file before and after a budget, and behaves as any tensor does."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from harness import CLOSE, is_virtual, tiled
from images import assert_same, pixels, save_tiff
from torch.nn import functional as F

import fullres
from fullres.dispatch.files import unbounded


@pytest.fixture(scope="module")
def slide(tmp_path_factory):
    values, path = pixels(300, 400, 3), tmp_path_factory.mktemp("slide") / "slide.tif"
    return save_tiff(path, values), values


@pytest.fixture(autouse=True)
def everything_is_large(monkeypatch):
    monkeypatch.setattr("fullres.io.reading._SMALL", 0)
    monkeypatch.setattr(unbounded, "TILE", 1 << 16)
    monkeypatch.setattr(unbounded, "_LARGE", 0)
    monkeypatch.setattr(unbounded, "engines", {})


def saved(x):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def gradient(x):
    weight = torch.ones(2, 3, 3, 3, dtype=torch.float64, requires_grad=True)
    return torch.autograd.grad(F.conv2d(x.permute(2, 0, 1).double(), weight).sin().sum(), weight)[0]


def in_inference_mode(x):
    with torch.inference_mode():
        return x.reshape(300, -1).to(torch.float64).T.contiguous()[3:].softmax(1)


class Subclass(torch.Tensor):
    def new_empty(self, size):  # which `deepcopy` needs
        return torch.empty(size, dtype=self.dtype).as_subclass(Subclass)


USES = {
    "ops": lambda x: (x.flip(0).double() - x.double().mean()) / torch.tensor([1.0, 2, 3]),
    "no rule": lambda x: x[..., 0].double().mode(),
    "statistics": lambda x: [x.median(), x.unique(), torch.quantile(x.double(), 0.9)],
    "like it": lambda x: [torch.ones_like(x.double()), x.new_zeros(3), x.new_ones(900, 900)],
    "pickled subclass": lambda x: pickle.loads(pickle.dumps(x.as_subclass(Subclass))),
    "copied subclass": lambda x: [copy.deepcopy(y := x.as_subclass(Subclass)), y.zero_()][0],
    "masks": lambda x: x[x > 200],
    "item": lambda x: x[4, 5, 1].item(),
    "a list of elements": lambda x: torch.tensor([x[4, 5, 1], x[6, 7, 2]]),
    "tolist": lambda x: x[4:6, 5].tolist(),
    "format": lambda x: int(f"{x[4, 5, 1]:d}"),
    "asarray": lambda x: np.asarray(x),
    "as_tensor": lambda x: torch.as_tensor(x, dtype=torch.float64),
    "dlpack": lambda x: torch.from_dlpack(x),
    "subclass": lambda x: x.as_subclass(Subclass) + 1,
    "parameter": lambda x: torch.nn.Parameter(x.double()).sum(),
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "save": saved,
    "deepcopy": lambda x: [copy.deepcopy(x), x.zero_()][0],
    "in place": lambda x: x.double().sub_(3).div_(2).unsqueeze_(0).transpose_(1, 2),
    "through a view": lambda x: [x, x[10:20].add_(1), x[:, 7].fill_(3)][0],
    "through numpy": lambda x: [x + 1, x.numpy().fill(7), x][::2],
    "out": lambda x: torch.add(x[:9], 1, out=x[9:18].clone()),
    "resize": lambda x: x.resize_(100, 7),
    "random": lambda x: torch.bernoulli(x / 255, generator=torch.Generator().manual_seed(0)),
    "an operand that changes": lambda x: [x + (y := torch.ones(300, 400, 3)), y.zero_()][0],
    "gradient": gradient,
    "inference mode": in_inference_mode,
}


@pytest.mark.parametrize("name", USES)
@pytest.mark.parametrize("where", ["outside", "inside", "after"])
def test_it_behaves_as_a_tensor_in_memory(slide, name, where):
    want = USES[name](torch.tensor(slide[1]))
    if where == "after":
        with tiled("64KiB"):
            image = fullres.imread(slide[0])[None][0]
    else:
        image = fullres.imread(slide[0])
    assert unbounded.record_of(image)
    if where == "inside":
        with tiled("64KiB"):
            got = USES[name](image)
    else:
        got = USES[name](image)
    torch.testing.assert_close(got, want, **CLOSE)


def test_only_the_chunks_of_a_crop_are_decoded(slide, decoded):
    crop = (fullres.imread(slide[0]).double() / 2)[:20, :30]
    assert "size=(20, 30, 3)" in repr(crop)
    assert not decoded
    assert_same(crop, slide[1][:20, :30] / 2)
    assert len(decoded) == 1
    with pytest.raises(ValueError, match="read-only"):  # for it would not reach the tensor
        crop.numpy()[:] = 0


def test_a_budget_takes_it_over_and_gives_it_back(slide, decoded):
    image = fullres.imread(slide[0])
    for _ in range(2):
        with tiled("64KiB"):
            half = image.double() / 2
            corner = half[:20, :30]
            assert type(half) is torch.Tensor
            assert is_virtual(image)
        assert not decoded
    half += 1
    assert_same(corner, slide[1][:20, :30] / 2 + 1)


def test_a_result_keeps_the_weights_that_made_it(slide):
    layer = torch.nn.Conv2d(3, 40, 21, 9).double().requires_grad_(False)
    want = layer(torch.tensor(slide[1]).permute(2, 0, 1).double())
    with tiled("64KiB"):
        got = layer(fullres.imread(slide[0]).permute(2, 0, 1).double())
    assert unbounded.record_of(got)
    layer.weight.zero_()
    torch.testing.assert_close(got, want, **CLOSE)


def test_a_graph_that_outlives_the_budget_gets_its_values(slide):
    weight = torch.ones(3, dtype=torch.float64, requires_grad=True)
    with tiled("64KiB"):
        x = fullres.imread(slide[0]).double()
        loss = (x * weight).sum()
    loss.backward()
    assert_same(weight.grad, slide[1].sum((0, 1), float))


def test_it_is_written_without_a_budget(tmp_path, slide):
    image = fullres.imread(slide[0])
    fullres.imwrite(tmp_path / "a.npy", image.flip(1))
    assert unbounded.record_of(image)
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), slide[1][:, ::-1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)], ids=str)
def test_noise_is_lazy_and_leaves_the_same_random_stream(slide, monkeypatch, dtype, order):
    def draws(image):
        torch.manual_seed(0)
        x = image[1:, 1:].to(dtype).permute(order)
        return torch.randn_like(x), torch.rand_like(x), x.clone().normal_(2, 3), torch.randn(5)

    monkeypatch.setattr("fullres.dispatch.files.noise._SHORTEST_RUN", 1 << 14)
    want, got = draws(torch.tensor(slide[1])), draws(fullres.imread(slide[0]))
    assert all(map(unbounded.record_of, got[:3]))
    assert [each.stride() for each in got] == [each.stride() for each in want]
    assert torch.equal(got[0][1:3, 2:200, 1:3], want[0][1:3, 2:200, 1:3])
    assert all(map(torch.equal, got, want))


def test_a_subclass_stays_in_the_file_and_equals_its_type(slide):
    half = fullres.imread(slide[0]).as_subclass(Subclass) / 2
    assert unbounded.record_of(half)
    assert {Subclass: "found"}[type(half)] == "found"
    assert type(half.sum()) is type(pickle.loads(pickle.dumps(half))) is Subclass
