"""The ops that only CUDA dispatches: that they have rules, and that the rules are right."""

import heapq
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import torchgen
import torchvision
from harness import CLOSE, assert_tiled, check, in_layout, outputs_and_gradients, randn, tiled
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from fullres.dispatch.calls.meta import predict
from fullres.dispatch.calls.op_info import OpCall, OpInfo, tensors_in
from fullres.dispatch.execute.random_ops import is_aligned, is_one_launch
from fullres.ops.registry import Layout

needs_cuda_build = pytest.mark.skipif(
    not torch.backends.cuda.is_built() or torch.__version__ < "2.10",
    reason="fake CUDA tensors need a CUDA build, and on older PyTorch a driver",
)

aten = torch.ops.aten
LARGE = 1 << 14  # elements


class Trace(TorchDispatchMode):
    def __init__(self, on="cuda"):
        super().__init__()
        self.on, self.large = on, set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        tensors = tensors_in([args, result]) if op.namespace != "prim" else []
        if any(t.numel() >= LARGE and t.device.type == self.on for t in tensors):
            self.large.add(op)
        return result

    def check(self, expected):
        infos = [OpInfo(op) for op in self.large]
        assert set(expected.split()) <= {info.name for info in infos}
        assert not [info.op for info in infos if not is_covered(info)]


def is_covered(info):
    return bool(info.rule or info.is_view or info.is_rng or info.is_foreach)


@pytest.fixture
def fake_cuda():
    with FakeTensorMode(), torch.device("cuda"):
        yield


def backward(loss):
    """Autograd's engine needs a real GPU, but its nodes can be called one by one."""
    grads, queue = {}, []

    def send(node, place, grad):
        if node is None or grad is None:
            return
        if hasattr(node, "variable"):
            node.variable.grad = torch.empty_like(node.variable)
            return
        if node not in grads:
            grads[node] = [None] * len(node._input_metadata)
            heapq.heappush(queue, (-node._sequence_nr(), id(node), node))
        wanted, before = node._input_metadata[place], grads[node][place]
        grad = grad.sum_to_size(wanted.shape).to(wanted.dtype)
        grads[node][place] = grad if before is None else before + grad

    with torch.no_grad():
        send(loss.grad_fn, 0, torch.ones_like(loss))
        while queue:
            node = heapq.heappop(queue)[2]
            results = node(*grads.pop(node))
            results = results if isinstance(results, tuple) else [results]
            for (earlier, place), grad in zip(node.next_functions, results):
                send(earlier, place, grad)


def resnet():
    model = torchvision.models.ResNet(torchvision.models.resnet.Bottleneck, [1, 1, 1, 1])
    model.layer1.eval()
    return lambda: F.cross_entropy(model(torch.empty(2, 3, 96, 96)), torch.empty(2).long())


def unet_3d():
    down = nn.Sequential(nn.Conv3d(1, 8, 3, 1, 1), nn.InstanceNorm3d(8, affine=True), nn.PReLU())
    inner = nn.Sequential(
        nn.MaxPool3d(2), nn.Conv3d(8, 16, 3, 1, 1), nn.BatchNorm3d(16), nn.LeakyReLU(),
        nn.Dropout3d(), nn.ConvTranspose3d(16, 8, 2, 2),
    )  # fmt: skip
    head = nn.Sequential(nn.Conv3d(16, 3, 1), nn.Upsample(scale_factor=2, mode="trilinear"))

    def loss():
        skip = down(torch.empty(1, 1, 32, 32, 32))
        y = head(torch.cat([skip, inner(skip)], 1))
        return F.cross_entropy(y, torch.empty(1, 64, 64, 64).long()) + y.softmax(1).mean()

    return loss


def group_norm_and_dropout():
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3), nn.GroupNorm(4, 16), nn.SiLU(), nn.Dropout(0.1), nn.AvgPool2d(2),
        nn.Conv2d(16, 16, 3, groups=16), nn.Upsample(scale_factor=2, mode="bilinear"),
    )  # fmt: skip

    def loss():
        y = model(torch.empty(2, 3, 64, 64))
        return F.binary_cross_entropy_with_logits(y, torch.rand_like(y))

    return loss


def windowed_attention():
    swin = torchvision.models.swin_transformer
    with mock.patch.object(nn.init, "trunc_normal_"):  # it reads values, which fakes lack
        block = swin.SwinTransformerBlock(32, 2, [4, 4], [2, 2], attention_dropout=0.1)
    return lambda: block(torch.empty(2, 30, 30, 32)).square().mean()


def attend(kernel, q, k, v, bias=None, lse=True):
    """`scaled_dot_product_attention` asks the GPU which of these to call."""
    op = getattr(aten, f"_scaled_dot_product_{kernel}_attention")
    return (op(q, k, v) if kernel == "flash" else op(q, k, v, bias, lse))[0]


def fused_attention():
    project = nn.Linear(64, 192)

    def loss():
        packed = project(torch.empty(2, 256, 64)).view(2, 256, 3, 2, 32)
        q, k, v = packed.permute(2, 0, 3, 1, 4).unbind()
        return sum(attend(name, q, k, v).sum() for name in ("flash", "efficient", "cudnn"))

    return loss


MODELS = {
    resnet: "cudnn_batch_norm cudnn_batch_norm_backward native_batch_norm_backward",
    unet_3d: "cudnn_batch_norm convolution_backward max_pool3d_with_indices_backward",
    group_norm_and_dropout: "native_dropout native_dropout_backward native_group_norm_backward",
    windowed_attention: "roll bmm native_dropout native_layer_norm_backward",
    fused_attention: " ".join(
        f"_scaled_dot_product_{name}_attention_backward" for name in ("flash", "efficient", "cudnn")
    ),
}


@pytest.mark.usefixtures("fake_cuda")
@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "autocast"])
@pytest.mark.parametrize("model", MODELS)
@needs_cuda_build
def test_every_large_op_of_a_model_has_a_rule(model, autocast):
    forward = model()
    with Trace() as trace:
        torch.set_autocast_enabled("cuda", autocast)  # `torch.autocast` would look for a GPU
        try:
            loss = forward()
        finally:
            torch.set_autocast_enabled("cuda", False)
            torch.clear_autocast_cache()
        backward(loss)
    trace.check(MODELS[model] + " _to_copy" * autocast)


def weights():
    parameters = [nn.Parameter(torch.empty(LARGE)) for _ in range(2)]
    for parameter in parameters:
        parameter.grad = torch.empty_like(parameter)
    return parameters


@pytest.mark.usefixtures("fake_cuda")
@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        (torch.optim.SGD, {"momentum": 0.9, "foreach": True}, "_foreach_mul _foreach_add"),
        (torch.optim.AdamW, {"foreach": True, "capturable": True}, "_foreach_addcdiv"),
        (torch.optim.Adam, {"fused": True}, "_fused_adam"),
    ],
)
def test_every_large_op_of_an_optimiser_is_split(kind, options, expected):
    parameters = weights()
    optimizer = kind(parameters, lr=0.1, **options)
    with Trace() as trace:
        for _ in range(2):
            nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
            optimizer.step()
    trace.check(f"{expected} _foreach_norm")


@pytest.fixture
def library():
    with torch.library._scoped_library("aten", "IMPL") as kernels:
        yield kernels


def test_every_large_op_of_a_gradient_scaler_is_split():
    """Its ops have no fake kernels, but it calls the same ones on a CPU."""
    parameters, scaler = weights(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(parameters, 0.1, momentum=0.9, fused=True)
    with Trace(on="cpu") as trace:
        scaler.scale(torch.ones(()))
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    trace.check("_amp_foreach_non_finite_check_and_unscale _fused_sgd")


@pytest.mark.parametrize(
    "name",
    [
        "cudnn_batch_norm", "miopen_batch_norm", "native_dropout",
        "_scaled_dot_product_flash_attention", "_scaled_dot_product_efficient_attention",
        "_scaled_dot_product_cudnn_attention",
    ],
)  # fmt: skip
def test_the_derivative_formulas_call_only_ops_with_rules(name):
    path = Path(torchgen.__file__).parent / "packaged" / "autograd" / "derivatives.yaml"
    formulas = re.search(rf"^- name: {name}\(.*\n((?:  .*\n)+)", path.read_text("utf-8"), re.M)[1]
    reverse = re.sub(r"^  result\d*:.*", "", formulas, flags=re.M)  # those are forward mode's
    called = {call.removesuffix("_symint") for call in re.findall(r"(\w+)\(", reverse)}
    infos = [OpInfo(getattr(aten, call).default) for call in called if hasattr(aten, call)]
    assert f"{name}_backward" in {info.name for info in infos}
    assert not [info.op for info in infos if not is_covered(info) and not info.is_composite]


@pytest.mark.usefixtures("fake_cuda")
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@needs_cuda_build
def test_half_precision_batch_norm_is_predicted_as_cuda_lays_it_out(layout, training):
    x, vector = in_layout(torch.empty(2, 4, 6, 6).half(), layout), torch.empty(4)
    args = (x, vector, vector, vector, vector, training, 0.1, 1e-5)
    info = OpInfo(aten.cudnn_batch_norm.default)
    y, mean, rstd, reserve = predict(OpCall(info, args, {}), exact=True).results
    assert y == Layout(x.shape, x.stride(), torch.float16)
    assert mean == rstd == Layout((4 * training,), (1,), torch.float32)
    assert (reserve.shape, reserve.dtype) == ((0,), torch.uint8)


@pytest.fixture
def cudnn_batch_norm(library):
    """CPU kernels with cuDNN's results, so that autograd and the engine run as on a GPU."""

    def forward(x, weight, bias, mean, var, training, momentum, eps):
        results = aten.native_batch_norm(x, weight, bias, mean, var, training, momentum, eps)
        return *results, torch.empty(0, dtype=torch.uint8)

    def reverse(x, grad, weight, mean, var, saved_mean, saved_rstd, eps, reserve):
        return aten.native_batch_norm_backward(
            grad, x, weight, mean, var, saved_mean, saved_rstd, True, eps, [True] * 3
        )

    library.impl("cudnn_batch_norm", forward, "CPU")
    library.impl("cudnn_batch_norm_backward", reverse, "CPU")
    return aten.cudnn_batch_norm


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("half", [False, True], ids=["float64", "float16"])
def test_cudnn_batch_norm(cudnn_batch_norm, half, layout, training):
    def norm(x, weight, bias):
        mean, var = weight.detach().sin(), bias.detach().exp()
        return cudnn_batch_norm(x, weight, bias, mean, var, training, 0.1, 1e-5)[0], mean, var

    x, weight, bias = in_layout(randn(2, 3, 9, 8), layout), randn(3), randn(3)
    inputs = (x.half(), weight.float(), bias.float()) if half else (x, weight, bias)
    ops = f"cudnn_batch_norm {'cudnn' if training else 'native'}_batch_norm_backward"
    check(norm, *inputs, ops=ops, **({"rtol": 2e-3, "atol": 2e-3} if half else {}))


@pytest.mark.skipif(not hasattr(aten, "_fused_rms_norm"), reason="this PyTorch has no such op")
def test_fused_rms_norm(library):
    def forward(x, shape, weight, eps):
        rstd = (x.square().mean(-1, keepdim=True) + eps).rsqrt()
        return x * rstd * weight, rstd

    def reverse(grad, x, shape, rstd, weight, wanted):
        raise AssertionError("the rule should have run")

    inputs = randn(2, 9, 7), randn(7)
    want = outputs_and_gradients(lambda x, w: forward(x, [7], w, 0.1)[0], inputs)
    library.impl("_fused_rms_norm", forward, "CPU")
    library.impl("_fused_rms_norm_backward", reverse, "CPU")
    with tiled(128) as run:
        got = outputs_and_gradients(lambda x, w: aten._fused_rms_norm(x, [7], w, 0.1)[0], inputs)
    assert_tiled(run.report(), "_fused_rms_norm _fused_rms_norm_backward")
    torch.testing.assert_close(got, want, **CLOSE)


def test_random_ops_whose_stream_a_gpu_deals_out_differently_are_not_chunked():
    assert is_one_launch(Layout((1 << 29,), (1,), torch.float32))
    assert not is_one_launch(Layout(((1 << 29) + 1,), (1,), torch.float32))
    assert is_one_launch(Layout((1 << 30,), (1,), torch.float16))
    assert is_aligned(torch.empty(64)[8:])
    assert not is_aligned(torch.empty(64)[2:])
