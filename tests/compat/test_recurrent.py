"""Recurrent layers whose batch does not fit run on a few sequences at a time."""

from unittest import mock

import pytest
import torch
from harness import CLOSE, outputs_and_gradients, randn
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_leaves

import fullres
from fullres.compat import recurrent

LAYERS = [
    lambda: nn.LSTM(4, 6, 2, bidirectional=True),
    lambda: nn.LSTM(4, 6, proj_size=3, batch_first=True),
    lambda: nn.GRU(4, 6, 2, batch_first=True),
    lambda: nn.RNN(4, 6, nonlinearity="relu"),
]


@pytest.fixture
def little_room(monkeypatch):
    monkeypatch.setattr(recurrent, "_LARGEST_WHOLE", 0)
    monkeypatch.setattr(recurrent, "_LARGEST_PART", 1e-5)
    monkeypatch.setattr(recurrent, "_is_fused", lambda *args: True)  # as in float32


@pytest.mark.usefixtures("little_room")
@pytest.mark.parametrize("make", LAYERS)
def test_parts_give_the_results_of_the_whole_batch(make, device):
    try:
        layer = make().to(device, torch.float64)
    except NotImplementedError:
        pytest.skip("this device has no recurrent kernels")
    x, made_by = randn(7, 7, 4, device=device), []

    def step():
        def forward(t):
            results = tree_leaves(layer(t, layer(t.flip(0))[1]))
            made_by.append(results[-1].grad_fn.next_functions)
            return results

        layer.zero_grad()
        return outputs_and_gradients(forward, [x]) + [p.grad for p in layer.parameters()]

    want = step()
    with fullres.budget("1GiB", device=device):
        got = step()
    assert len(made_by[1]) > len(made_by[0]) or device != "cpu"  # one per part
    assert got[0].stride() == want[0].stride()
    torch.testing.assert_close(got, want, **CLOSE)


def compare_in_parts(layer, forward, x, device="cpu", **tolerances):
    def step():
        torch.manual_seed(1)
        layer.zero_grad()
        found = outputs_and_gradients(forward, [x]) + [p.grad for p in layer.parameters()]
        return found, torch.get_rng_state()

    want = step()
    with (
        mock.patch.object(recurrent, "_split", wraps=recurrent._split) as padded,
        mock.patch.object(recurrent, "_split_packed", wraps=recurrent._split_packed) as packed,
        fullres.budget("1GiB", device=device),
    ):
        got = step()
    (split,) = {call.args[1] for call in padded.call_args_list + packed.call_args_list}
    assert split < x.shape[1]
    torch.testing.assert_close(got, want, **CLOSE | tolerances)


@pytest.mark.usefixtures("little_room")
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])  # only the first is fused
@pytest.mark.parametrize("options", [{}, {"bidirectional": True, "bias": False}])
def test_dropout_between_layers_keeps_its_masks(batch_first, dtype, options):
    layer = nn.LSTM(4, 6, 3, dropout=0.5, batch_first=batch_first, dtype=dtype, **options)
    tolerances = {"atol": 1e-5, "rtol": 1e-4} if dtype == torch.float32 else {}
    x = randn(9, 9, 4).to(dtype)
    compare_in_parts(layer, lambda t: tree_leaves(layer(t)), x, **tolerances)


@pytest.mark.usefixtures("little_room")
@pytest.mark.parametrize("make", LAYERS)
def test_packed_sequences(make, device):
    try:
        layer = make().to(device, torch.float64)
    except NotImplementedError:
        pytest.skip("this device has no recurrent kernels")

    def forward(t):
        packed = pack_padded_sequence(t, [3, 9, 1, 9, 5, 2, 7], enforce_sorted=False)
        y, state = layer(packed, layer(packed)[1])
        return [y.data, *tree_leaves(state)]

    compare_in_parts(layer, forward, randn(9, 7, 4, device=device), device)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_a_layer_can_still_be_scripted():
    layer, x = nn.Sequential(nn.LSTM(4, 6)), torch.randn(5, 3, 4)
    with fullres.budget("1GiB", device="cpu"):
        torch.testing.assert_close(torch.jit.script(layer)(x), layer(x))


@pytest.mark.one_in(2)
@pytest.mark.slow
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_batch_of_many_times_the_budget(kind):
    layer = kind(16, 64)
    with fullres.budget("128MiB", device="cpu") as run:
        layer(torch.ones(100, 2000, 16))[0].mean().backward()
    assert run.report().peak_bytes <= 128 << 20
    got = layer.weight_hh_l0.grad
    layer.zero_grad()
    layer(torch.ones(100, 1, 16))[0].mean().backward()
    torch.testing.assert_close(got, layer.weight_hh_l0.grad, rtol=1e-3, atol=1e-6)
