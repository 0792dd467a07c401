import copy
import json
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fullres
from fullres.cli import main
from fullres.devices.cpu import CpuBackend
from fullres.dispatch.calls.op_info import INFOS
from fullres.dispatch.execute.eager import run_eagerly
from fullres.dispatch.policy import gpu
from fullres.dispatch.storage.record import State
from fullres.dispatch.storage.table import StorageTable
from fullres.ops.primitives.map import elementwise
from fullres.ops.registry import RULES


@pytest.fixture
def model():
    first = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(0.2), nn.MaxPool2d(2)]
    return nn.Sequential(*first, nn.Conv2d(4, 2, 1))


@pytest.fixture
def step(model):
    x, labels = torch.rand(2, 3, 18, 18), torch.randint(2, (2, 8, 8))
    return lambda: F.cross_entropy(model(x / 3).float(), labels, weight=torch.tensor([1.0, 2.0]))


@pytest.fixture
def plant(monkeypatch):
    """Makes an op's rule wrong by a factor or an offset."""

    def planted(op, factor=1, offset=0):
        right = RULES[op]

        def wrong(*args, **kwargs):
            values = right(*args, **kwargs)
            first, *rest = values if isinstance(values, tuple) else [values]
            first = first and elementwise(lambda tile: tile * factor + offset, first)
            return (first, *rest) if rest else first

        monkeypatch.setitem(RULES, op, wrong)
        INFOS.clear()

    yield planted
    monkeypatch.undo()
    INFOS.clear()


def test_a_float32_model_agrees_in_float64(model, step):
    found = fullres.verify(model, step)
    assert found
    assert (found.verdict, found.dtype, found.notes) == ("same", "float64", ())
    assert {"convolution", "convolution_backward", "native_batch_norm"} <= found.ops_tiled.keys()
    assert {row.name for row in found.differences} == {"loss", *model.state_dict()}
    assert 0 < max(row.difference for row in found.differences) < 1e-9
    assert 0 < max(row.noise for row in found.differences) < 1e-9
    assert json.loads(json.dumps(found.to_json())) == found.to_json()


def test_a_planted_wrong_rule_is_caught(model, step, plant):
    plant("aten::max_pool2d_with_indices_backward", 1 + 1e-6)
    found = fullres.verify(model, step)
    assert not found
    assert found.verdict == "different"
    # Just the gradients in front of the pool. That of the first bias is zero anyway.
    beyond = {row.name for row in found.differences if row.difference > row.tolerance}
    assert beyond == {"0.weight", "1.weight", "1.bias"}
    assert "gradients  0.weight" in str(found)


@pytest.fixture
def like_a_gpu(monkeypatch, device):
    """On a CPU, this makes the engine swap and replay whole tensors as it does on a GPU."""
    monkeypatch.setattr(CpuBackend, "is_asynchronous", device == "cpu")
    model = nn.Sequential(*conv_norm_relu(), nn.Conv2d(8, 8, 3), nn.GELU(), nn.Dropout(0.2))
    model, x = model.to(device), torch.rand(2, 3, 48, 48, device=device)
    return model, lambda: model(x).square().mean()


def test_on_a_gpu_it_also_swaps_and_recomputes(like_a_gpu):
    found = fullres.verify(*like_a_gpu, tile="128KiB")
    assert (found.verdict, found.notes) == ("same", ())
    assert min(found.swapped_bytes, found.recomputed_bytes) >= 2 * 8 * 46 * 46 * 8
    assert "swapped and" in str(found)


@pytest.mark.parametrize("state", [State.SWAPPED, State.DROPPED])
def test_a_tensor_that_comes_back_wrong_is_caught(like_a_gpu, monkeypatch, state):
    right = StorageTable.make_resident

    def wrong(storages, record, *args):
        spoilt.extend([record] if record.state is state and record.dtype == torch.float64 else [])
        right(storages, record, *args)

    def spoiling(storages, call):
        for record in {*spoilt} & {*call.records}:
            record.tensor().mul_(1.001)
            spoilt.remove(record)
        return run_eagerly(storages, call)

    spoilt = []
    monkeypatch.setattr(StorageTable, "make_resident", wrong)
    monkeypatch.setattr(gpu, "run_eagerly", spoiling)
    found = fullres.verify(*like_a_gpu, tile="128KiB")
    assert found.verdict == "different"
    assert "Only the run that swaps" in found.notes[0]


def conv_norm_relu():
    return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("loss", [torch.mean, lambda y: y.square().sum()], ids=["mean", "squares"])
def test_a_gradient_that_cancels_raises_no_alarm_and_loosens_no_tolerance(dtype, loss):
    model, x = conv_norm_relu().to(dtype), torch.randn(2, 3, 96, 96, dtype=dtype)
    found = fullres.verify(model, lambda: loss(model(x)), tile="64KiB")
    assert (found.verdict, found.dtype, found.notes) == ("same", "float64", ())
    assert max(row.difference for row in found.differences) < 1e-12
    assert {row.tolerance for row in found.differences} == {1e-10}


def test_a_long_sum_may_drift_by_a_rounding_error_for_each_term():
    model, x = nn.Conv2d(1, 1, 1), torch.rand(1, 1, 2048, 2048)
    found = fullres.verify(model, lambda: model(x).mean(), tile="4MiB")
    assert found.verdict == "same"
    assert {row.tolerance for row in found.differences} == {2**22 * 2.0**-52}


def test_a_loss_that_cancels_raises_no_alarm():
    model, x = conv_norm_relu()[:2], torch.randn(2, 3, 16, 16)
    assert fullres.verify(model, lambda: model(x).mean(), tile="4KiB").verdict == "same"


def test_gradients_that_are_all_zero_prove_nothing(model, step):
    found = fullres.verify(model, lambda: 0 * step())
    assert found.verdict == "inconclusive"
    assert "all zero" in found.notes[0]


def test_a_fault_in_a_gradient_that_should_cancel_is_caught(plant):
    model, x = conv_norm_relu(), torch.randn(2, 3, 16, 16)
    plant("aten::native_batch_norm_backward", offset=1e-11)
    found = fullres.verify(model, lambda: model(x).mean(), tile="4KiB")
    assert found.verdict == "different"
    assert "0.bias" in {row.name for row in found.differences if row.difference > row.tolerance}


def test_a_fault_in_a_small_but_true_gradient_is_caught(plant):
    model, x = conv_norm_relu(), torch.randn(2, 3, 16, 16)
    plant("aten::native_batch_norm_backward", 1.001)
    found = fullres.verify(model, lambda: 1e-8 * model(x).mean() + model[1].bias.sum(), tile="4KiB")
    beyond = {row.name for row in found.differences if row.difference > row.tolerance}
    assert "0.weight" in beyond


def test_a_rule_that_gives_nan_is_caught(model, step, plant):
    plant("aten::convolution", float("nan"))
    found = fullres.verify(model, step)
    assert found.verdict == "different"
    assert json.loads(json.dumps(found.to_json(), allow_nan=False))["differences"]


def test_all_is_left_as_it_was(model, step):
    optimizer, counter = torch.optim.Adam(model.parameters()), torch.zeros(1)
    step().backward()
    optimizer.step()

    def state():
        gradients = [weight.grad for weight in model.parameters()]
        moments = optimizer.state_dict()["state"]
        streams = torch.get_rng_state(), random.getstate()[1], np.random.get_state()[1:]
        return model.state_dict(), gradients, moments, counter, streams

    def training_step():
        optimizer.zero_grad()
        counter.add_(1)
        (step() * counter * random.random() * np.random.rand()).backward()
        optimizer.step()

    before, addresses = copy.deepcopy(state()), [w.data_ptr() for w in model.parameters()]
    assert fullres.verify(model, training_step)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert [weight.data_ptr() for weight in model.parameters()] == addresses
    assert torch.get_default_dtype() == torch.float32
    training_step()


@pytest.mark.parametrize(
    ("factor", "verdict"), [(1, "same"), (1.02, "inconclusive"), (1.2, "different")]
)
def test_a_model_that_refuses_float64(model, step, plant, factor, verdict):
    def fussy():
        assert model[0].weight.dtype == torch.float32, "float32 only"
        return step()

    plant("aten::max_pool2d_with_indices_backward", factor)
    found = fullres.verify(model, fussy)
    assert (found.verdict, found.dtype) == (verdict, "float32")
    assert "float32 only" in found.notes[0]


def test_in_float32_a_difference_that_long_sums_explain_is_inconclusive(plant):
    model, x = nn.Conv2d(1, 1, 1), torch.rand(1, 1, 512, 512)

    def fussy():
        assert model.weight.dtype == torch.float32
        return model(x).square().mean()

    plant("aten::convolution", 1.01)  # 512 * 512 rounding errors are 3%
    found = fullres.verify(model, fussy, tile="256KiB")
    assert found.verdict == "inconclusive"
    assert "smaller input" in found.notes[1]


def test_unseeded_randomness_is_inconclusive(model, step):
    rng = np.random.default_rng(0)
    found = fullres.verify(model, lambda: step() * rng.random())
    assert found.verdict == "inconclusive"
    assert "Plain runs differ" in found.notes[0]


def test_a_step_that_was_not_tiled_proves_nothing(model, step):
    found = fullres.verify(model, step, tile="64MiB")
    assert found.verdict == "inconclusive"
    assert "smaller tile" in found.notes[0]


def test_bad_arguments(model, step):
    with pytest.raises(fullres.FullresError, match="takes a module and a function"):
        fullres.verify(step, model)
    with pytest.raises(fullres.FullresError, match="no gradients"):
        fullres.verify(model, lambda: step().item())
    with fullres.budget("1GiB"), pytest.raises(fullres.FullresError, match="outside the budget"):
        fullres.verify(model, step)
    with pytest.raises(ZeroDivisionError):
        fullres.verify(model, lambda: 1 / 0)


SCRIPT = """
import numpy as np, torch
from torch import nn
from fullres.ops.primitives.map import elementwise
from fullres.ops.registry import RULES
right = RULES["aten::avg_pool2d_backward"]
RULES["aten::avg_pool2d_backward"] = lambda *args: elementwise(lambda t: t * 1.001, right(*args))
model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.AvgPool2d(2), nn.Conv2d(4, 1, 1)).cuda()
try:
    while True:
        x = torch.from_numpy(np.random.rand(1, 3, 34, 34)).float()
        model(x.to("cuda")).square().mean().backward()
finally:
    torch.save(model.state_dict(), "last.pt")
"""


@pytest.mark.slow
def test_command_catches_a_planted_rule(tmp_path, monkeypatch, capsys):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "last.pt").write_text("a week of training")
    monkeypatch.chdir(tmp_path)
    assert main.main(["verify", "--json", "train.py"]) == 1
    found = json.loads(capsys.readouterr().out)
    assert (found["format"], found["verdict"], found["dtype"]) == (1, "different", "float64")
    beyond = {row["name"] for row in found["differences"] if row["difference"] > row["tolerance"]}
    assert beyond == {"Sequential.0.weight", "Sequential.0.bias"}
    assert (tmp_path / "last.pt").read_text() == "a week of training"
