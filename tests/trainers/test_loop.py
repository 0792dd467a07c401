"""What a loop of one's own does besides forward and backward."""

import copy
import io
import os
import warnings

import pytest
import torch
import torch.nn.functional as F
from harness import CLOSE, engine, finish_spilling, is_virtual, randn, tiled
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader
from trainers.comparing import pictures, python, same_under_a_budget, segmenter

from fullres.dispatch.pytorch import torch_private
from fullres.dispatch.storage.materialize import Materializer

forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
maps = pytest.mark.skipif(not torch_private.CAN_SWAP, reason="older PyTorch cannot map a storage")


def test_loss_scaling_accumulation_clipping_ema_validation_and_resuming(tmp_path):
    def parts():
        model = segmenter()
        average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.7), use_buffers=False)
        steps = torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-3)
        return model, average, steps, torch.amp.GradScaler("cpu", growth_interval=1)

    def epoch(model, average, steps, scaler, overflow=1.0):
        for images, labels in DataLoader(pictures(4), 2, shuffle=True):
            scaler.scale(F.cross_entropy(model(images), labels) * overflow).backward()
        scaler.unscale_(steps)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(steps)
        scaler.update()
        steps.zero_grad()
        average.update_parameters(model)

    def program(folder):
        epoch(*(first := parts()))
        best = copy.deepcopy(first[0].state_dict())
        epoch(*first, overflow=torch.inf)  # a step that the scaler must skip
        torch.save([part.state_dict() for part in first], folder / "last.pt")
        for part, state in zip(second := parts(), torch.load(folder / "last.pt")):
            part.load_state_dict(state)
        epoch(*second)
        model, average, steps, scaler = second
        with torch.inference_mode():
            whole = average.eval()(pictures(1, 31, 27).tensors[0]).softmax(1)
        return best, model.state_dict(), steps.state_dict()["state"], whole, scaler.get_scale()

    same_under_a_budget(program, tmp_path, ops="convolution_backward _softmax")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_mixed_precision_is_as_close_to_float64_as_plain_pytorch(dtype):
    exact, (images, labels) = segmenter(), pictures(2).tensors

    def gradient(model, images):
        with torch.autocast("cpu", dtype):
            loss = F.cross_entropy(model(images), labels)
        parts = torch.autograd.grad(1024 * loss, list(model.parameters()))
        return torch.cat([part.flatten().double() for part in parts])

    model, want = copy.deepcopy(exact).float(), gradient(exact, images)
    plain_error = (gradient(model, images.float()) - want).norm()
    with tiled(2048, room=10_000) as run:
        got = gradient(model, images.float())
    assert run.report().ops_tiled["convolution_backward"]
    assert plain_error / 10 < (got - want).norm() < 2 * plain_error


def state():
    shared = randn(60, 50).exp()
    return {
        "views": [shared, shared[5:].t()],
        "others": [(randn(9, 5, 8, 7) * 9).to(t) for t in (torch.int64, torch.bfloat16, bool)],
        "parameter": nn.Parameter(randn(40, 40) * 2),
        "layout": (randn(9, 5, 8, 7) * 2).contiguous(memory_format=torch.channels_last),
        "constant": torch.ones(50, 50),
    }


def test_a_checkpoint_is_written_from_virtual_tensors_and_is_plain_pytorchs_byte_for_byte():
    files = io.BytesIO(), io.BytesIO()
    torch.save(state(), files[0])
    torch.manual_seed(0)
    with tiled(1024, room=3000):
        tensors = state()
        torch.save(tensors, files[1])
        assert is_virtual(tensors["views"][0])
    assert files[1].getvalue() == files[0].getvalue()


def test_what_is_loaded_can_spill_and_keeps_its_aliases():
    file, want = io.BytesIO(), state()
    want["late view"] = want["views"][0][1]
    torch.save(want, file)
    with tiled(1024, room=3000):
        got = torch.load(io.BytesIO(file.getvalue()))
        finish_spilling()
        assert all(map(is_virtual, [*got["views"], got["layout"]]))
        for tensors in (got, want):
            tensors["late view"].neg_()
    torch.testing.assert_close(got, want, **CLOSE)


@pytest.mark.parametrize("first_seen_as", [torch.uint8, torch.int64])
def test_a_tensor_that_spills_as_another_type_while_it_is_written(first_seen_as):
    x = randn(40, 40)
    with tiled(8192, room=0):
        target, z = (2 * x).view(first_seen_as).clone().view(torch.float64), x * 3
        finish_spilling()
        target.mul_(2).addcmul_(z, z)
    torch.testing.assert_close(target, 4 * x + 9 * x * x, **CLOSE)


LARGE_STATE = """
import atexit, torch
def state(): return [torch.full([1024, 1024], float(n)).add_(1) for n in range(48)]
torch.save(state(), "large.pt")
loaded = torch.load("large.pt")
atexit.register(lambda: print([int(tensor.mean()) for tensor in loaded] == list(range(1, 49))))
"""


@pytest.mark.slow
def test_a_checkpoint_of_three_budgets_and_an_exit_handler_that_reads_it(tmp_path):
    (tmp_path / "train.py").write_text(LARGE_STATE)
    done = python("-m", "fullres", "run", "--budget=64MiB", "train.py", cwd=tmp_path)
    assert done.stdout == "True\n", done.stderr
    assert float(done.stderr.split()[2]) <= 64
    assert done.stderr.split()[3] == "MiB"


@forks
@maps
def test_a_fork_leaves_the_parents_tensors_spilled_and_writes_each_value_once(monkeypatch):
    plain, weight = randn(6, 400), randn(30, 40).requires_grad_()
    with tiled(room=0):
        data, twin = plain * 2, plain.new_empty(6, 400)
        twin.copy_(data)
        activation, written, write = weight.exp(), [], Materializer.to_one_file
        monkeypatch.setattr(
            Materializer, "to_one_file", lambda m, s: written.extend(s) or write(m, s)
        )

        def read(indices):
            twin.zero_()  # in the worker alone
            return data[indices]

        for epoch in range(3):
            loader = DataLoader(
                range(6), 3, num_workers=1, collate_fn=read, multiprocessing_context="fork"
            )
            torch.testing.assert_close(torch.cat(list(loader)), plain * 2 + epoch // 2, **CLOSE)
            assert all(map(is_virtual, (data, twin, activation)))
            assert engine().storages.find(activation) not in written
            assert written.count(engine().storages.find(data)) == 1 + epoch // 2
            if epoch == 1:
                data += 1
    torch.testing.assert_close(twin, plain * 2, **CLOSE)


def test_compiled_code_runs_eagerly_with_one_warning_and_compiles_again_afterwards():
    graphs, x = [], randn(2, 3, 13, 11)

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    before = torch.compile(lambda t: t.sin() + 1, backend=backend, fullgraph=True)
    with warnings.catch_warnings(record=True) as caught, tiled() as run:
        warnings.simplefilter("always")
        torch.optim.SGD([nn.Parameter(x)], 1).step()  # which turns the compiler off, in its way
        assert not caught
        inside = torch.compile(nn.AvgPool2d(2), backend=backend)
        y = inside(before(before(x)))
    assert [(w.filename, "runs eagerly" in str(w.message)) for w in caught] == [(__file__, True)]
    assert (graphs, run.report().ops_tiled["sin"]) == ([], 2)
    torch.testing.assert_close(y, F.avg_pool2d((x.sin() + 1).sin() + 1, 2), **CLOSE)
    before(x)
    assert len(graphs) == 1


class OnTheCpu(nn.DataParallel):
    """Believes that it has two devices."""

    def __init__(self, module):
        nn.Module.__init__(self)
        self.module, self.device_ids, self.output_device = module, [0, 1], 0

    def scatter(self, inputs, kwargs, device_ids):
        assert device_ids == [0, 0]
        return [(share,) for share in inputs[0].chunk(2)], [{}, {}]

    def gather(self, outputs, output_device):
        return torch.cat(outputs)


def test_data_parallel_runs_its_shares_in_turn_with_one_warning(device):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    model, x = segmenter().to(device), pictures(4).tensors[0].to(device)
    replicas = [copy.deepcopy(model) for _ in range(2)]
    parallel = OnTheCpu(model) if device == "cpu" else nn.DataParallel(model, [0, 1])
    for _ in range(2):
        want = torch.cat([replica(share) for replica, share in zip(replicas, x.chunk(2))])
        want.square().sum().backward()
    with pytest.warns(UserWarning, match="one after the other") as caught:  # noqa: PT031, SIM117
        with tiled(4096, room=30_000, device=device) as run:
            for _ in range(2):
                (got := parallel(x)).square().sum().backward()
    assert (len(caught), run.report().ops_tiled["convolution"]) == (1, 12)
    sums = [a.grad + b.grad for a, b in zip(*[replica.parameters() for replica in replicas])]
    torch.testing.assert_close(
        (got, [p.grad for p in model.parameters()], model.state_dict()),
        (want, sums, replicas[0].state_dict()),
        **CLOSE,
    )


@pytest.mark.parametrize("shape", [(2000,), (3, 5, 90), (2, 7, 13, 11), (1, 8, 9, 7, 10)])
def test_printing_a_large_tensor_leaves_it_virtual(shape):
    x = randn(*shape).requires_grad_()
    want = repr(x.exp()), repr(x.exp().transpose(0, -1) > 1)
    with tiled():
        y = x.exp()
        assert (repr(y), repr(y.transpose(0, -1) > 1)) == want
        assert is_virtual(y)


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_model_is_traced_and_exported(strict):
    model, x = segmenter().eval(), pictures(1).tensors[0]
    with tiled(4096, room=0), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        traced = torch.jit.trace(model, x) if hasattr(torch.jit, "trace") else model
        exported = torch.export.export(model, (x,), strict=strict).module()
    torch.testing.assert_close((traced(x + 1), exported(x + 1)), (model(x + 1),) * 2, **CLOSE)
