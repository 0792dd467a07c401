"""Every translation against TensorFlow's own kernel, untiled and in tiles.

Each of `CASES` is traced with its gradient, TensorFlow runs that graph, and each
op that has a translation is then run again from the inputs that it had there.
"""

from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf
import torch
from harness import is_virtual, tiled

from fullres.tensorflow.ops import TRANSLATIONS, InvalidArgument, Untranslatable

from .cases import BOXES, CASES, IMAGE, ROWS, named, v1

TILE = 400  # elements
TOLERANCES = {"float64": 1e-11, "float32": 2e-5}
# These compute in float32, whatever type they are given.
IN_FLOAT32 = ("ResizeBi", "CropAndResize")
FLOAT32_RESULTS = (
    "ResizeArea",
    "ResizeBicubic",
    "ResizeBilinear",
    "CropAndResize",
    "CropAndResizeGradBoxes",
)
# In half precision, the other inputs of these ops stay float32.
HALF_INPUTS = {
    "FusedBatchNorm": [0], "FusedBatchNormGrad": [0, 1], "ResizeBilinearGrad": [1],
    "ResizeBicubicGrad": [1], "CropAndResize": [0], "CropAndResizeGradImage": [],
    "CropAndResizeGradBoxes": [1], "ImageProjectiveTransform": [0],
}  # fmt: skip
FORWARD = ("Conv2D", "Conv3D", "DepthwiseConv2dNative")


def with_gradient(function):
    def step(*inputs):
        results = tf.nest.flatten(function(*inputs))
        results = [y for y in results if y.dtype.is_floating]
        noise = [
            tf.constant(random(y.shape), y.dtype) if y.shape.is_fully_defined() else tf.sin(y)
            for y in results
        ]
        for gradient in tf.gradients(results, list(inputs), noise) if results else []:
            if gradient is not None:
                tf.convert_to_tensor(gradient)  # that of a gather is sparse

    return step


def random(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(tuple(shape))


def plain(value):
    """Return an attribute as the translations take it."""
    if isinstance(value, tf.DType):
        return getattr(torch, value.name)
    return value.decode() if isinstance(value, bytes) else value


@cache
def calls_in(name, dtype=None):
    """Return the type, attributes, inputs and TensorFlow's results of each distinct call."""
    function, shapes, own = CASES[name]
    with tf.Graph().as_default() as graph:
        with_gradient(function)(
            *[tf.constant(random(shape, i + 1), dtype or own) for i, shape in enumerate(shapes)]
        )
    ops = [op for op in graph.get_operations() if op.type in TRANSLATIONS]
    config = v1.ConfigProto(intra_op_parallelism_threads=1, device_count={"GPU": 0})
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = v1.OptimizerOptions.L0
    with v1.Session(graph=graph, config=config) as session:
        values = session.run([(list(op.inputs), op.outputs) for op in ops])
    attrs = [{a.name: plain(op.get_attr(a.name)) for a in op.op_def.attr} for op in ops]
    calls = {}
    for op, given, (inputs, results) in zip(ops, attrs, values):
        sizes = [x.tolist() if x.size < 9 and x.dtype.kind == "i" else x.shape for x in inputs]
        calls.setdefault(str([op.type, given, sizes]), (op.type, given, inputs, results))
    return list(calls.values())


def as_tensor(array, device="cpu"):
    return (array if torch.is_tensor(array) else torch.from_numpy(np.array(array))).to(device)


def translated(op_type, attrs, inputs, device="cpu", prepare=lambda x: x):
    """Run a translation with no more than the registry promises it, and return all its results."""
    translation, count = TRANSLATIONS[op_type], len(inputs)
    static, unread = (
        {p % count for p in places} for places in (translation.static, translation.shape_only)
    )
    given = [
        np.array(x.float() if torch.is_tensor(x) else x)
        if i in static
        else SimpleNamespace(shape=x.shape)
        if i in unread
        else prepare(as_tensor(x, device))
        for i, x in enumerate(inputs)
    ]
    tensors = [x for x in given if isinstance(x, torch.Tensor)]
    versions = [x._version for x in tensors]
    results = translation(attrs, *given)
    assert [x._version for x in tensors] == versions, f"{op_type} wrote to an input"
    return [results] if isinstance(results, torch.Tensor) else list(results)


def compare(op_type, attrs, results, expected):
    assert len(results) == len(expected), op_type
    defined = None
    if op_type.startswith("FusedBatchNorm"):  # its kernels leave the other results unwritten
        defined = 3 if "Grad" in op_type else 5 if attrs["is_training"] else 1
    for got, array in list(zip(results, expected))[:defined]:
        want = as_tensor(array)
        name = str(want.dtype).removeprefix("torch.")
        name = "float32" if name == "float64" and op_type.startswith(IN_FLOAT32) else name
        assert_close(f"{op_type} {attrs}", got.cpu(), want, TOLERANCES.get(name, 0))


def assert_close(label, got, want, error):
    """`error` is relative to each element, or to the largest one."""
    error *= want.is_floating_point()
    scale = (
        want.double().nan_to_num(0, 0, 0).abs().max().clamp(1, 1e3).item() if want.numel() else 0
    )
    torch.testing.assert_close(
        got,
        want,
        rtol=error,
        atol=error * scale,
        equal_nan=True,
        msg=lambda text: f"{label}: {text}",
    )


@pytest.mark.parametrize("name", CASES)
def test_untiled(name, device):
    assert calls_in(name)
    for op_type, attrs, inputs, expected in calls_in(name):
        compare(op_type, attrs, translated(op_type, attrs, inputs, device), expected)


@pytest.mark.parametrize("name", CASES)
def test_in_tiles(name, device):
    """Large inputs are lazy, as they are in a step. A result that is large must be so too."""
    tile = TILE * np.dtype(CASES[name][2]).itemsize
    with tiled(tile, device=device) as run:
        for op_type, attrs, inputs, expected in calls_in(name):
            results = translated(op_type, attrs, inputs, device, torch.clone)
            assert is_virtual(results[0]) or results[0].untyped_storage().nbytes() <= tile, op_type
            compare(op_type, attrs, results, expected)
    report = run.report()
    assert set(report.ops_tiled) - {"clone"} or name in ("splits", "views", "batch_norm_of_one")
    assert not report.ops_whole


@pytest.mark.parametrize("name", CASES)
def test_other_strides(name):
    def backwards(x):
        axes = list(range(x.dim()))[::-1]
        return x.permute(axes).contiguous().permute(axes)

    for op_type, attrs, inputs, expected in calls_in(name):
        compare(op_type, attrs, translated(op_type, attrs, inputs, prepare=backwards), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_half_precision(name, dtype, device):
    """TensorFlow lacks many half kernels on a CPU, so the judge is float32 on the same numbers."""
    for op_type, attrs, inputs, _ in calls_in(name):
        places = HALF_INPUTS.get(op_type.removesuffix("V2").removesuffix("V3"), range(len(inputs)))
        places = [i for i in places if inputs[i].dtype.kind == "f"]
        if not places or op_type == "Cast":
            continue
        both = []
        for wanted in (dtype, torch.float32):
            given = [
                as_tensor(x).to(dtype).to(wanted) if i in places else x
                for i, x in enumerate(inputs)
            ]
            types = {key: wanted for key in ("T", "Tout") if key in attrs}
            both.append(translated(op_type, attrs | types, given, device))
        for i, (got, want) in enumerate(zip(*both)):
            stays = (
                op_type in FLOAT32_RESULTS
                or ("BatchNorm" in op_type and i)
                or not want.is_floating_point()
            )
            assert got.dtype == (want.dtype if stays else dtype), op_type
            if op_type not in ("FloorDiv", "Digamma", "Lgamma"):  # these leap, or cancel
                want = (
                    want.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
                    if "Segment" in op_type
                    else want
                )
                assert_close(
                    op_type, got.cpu(), want.to(got.dtype).cpu(), 6 * torch.finfo(dtype).eps
                )


def test_every_translation_has_a_case():
    assert {call[0] for name in CASES for call in calls_in(name)} == set(TRANSLATIONS)


@pytest.mark.parametrize(
    "name", ["conv2d", "conv2d_explicit", "conv3d", "max_pool", "avg_pool3d", "space_and_depth"]
)
def test_channels_first(name):
    """TensorFlow has these on a GPU only, so the calls are those of channels-last, transposed."""

    def first(per_axis):
        return [per_axis[0], per_axis[-1], *per_axis[1:-1]]

    for op_type, attrs, inputs, (expected, *_) in calls_in(name):
        if "data_format" not in attrs:
            continue
        attrs = attrs | {
            key: first(attrs[key]) for key in ("strides", "ksize", "dilations") if key in attrs
        }
        attrs["data_format"] = "".join(first(attrs["data_format"]))
        if attrs.get("explicit_paddings"):
            attrs["explicit_paddings"] = np.ravel(
                first(np.reshape(attrs["explicit_paddings"], (-1, 2)))
            ).tolist()
        inputs = [
            x
            if op_type.startswith("Conv") and i == 1
            else np.array(first(x))
            if x.ndim == 1
            else np.moveaxis(x, -1, 1).copy()
            for i, x in enumerate(inputs)
        ]
        expected = expected if "Filter" in op_type else np.moveaxis(expected, -1, 1)
        compare(op_type, attrs, translated(op_type, attrs, inputs), [expected])


@pytest.mark.parametrize("name", ["conv2d", "conv3d", "depthwise"])
def test_gradients_of_dilated_and_grouped_convolutions(name):
    """TensorFlow's CPU kernels reject these, so autograd differentiates the forward translation."""
    op_type, attrs, (x, w), _ = next(
        call for call in calls_in(name) if call[0] in FORWARD and call[2][1].shape[0] > 1
    )
    attrs = attrs | {"dilations": [1, *[2, 3, 1][: x.ndim - 2], 1]}
    w = w[..., :2, :4] if name == "conv2d" else w
    tensors = [torch.tensor(each, requires_grad=True) for each in (x, w)]
    y = TRANSLATIONS[op_type](attrs, *tensors)
    wanted = torch.autograd.grad(y, tensors, torch.tensor(grad := random(y.shape)))
    version = "V2" * (name == "conv3d")
    with tiled(8 * TILE):
        for side, inputs, want in zip(("Input", "Filter"), ([x.shape, w], [x, w.shape]), wanted):
            backward = f"{op_type}Backprop{side}{version}"
            compare(backward, attrs, translated(backward, attrs, [*inputs, grad]), [want.numpy()])


def test_the_first_of_equal_maxima_in_a_volume_takes_the_gradient():
    """TensorFlow's kernels for volumes disagree, so the judge is its kernel for each plane."""
    for op_type, attrs, inputs, (expected, *_) in calls_in("max_pool"):
        if op_type == "MaxPoolGrad":
            attrs = attrs | {key: [1, *attrs[key]] for key in ("ksize", "strides")}
            results = translated("MaxPool3DGrad", attrs, [x[None] for x in inputs])
            compare("MaxPool3DGrad", attrs, results, [expected[None]])


@pytest.mark.parametrize(
    ("op_type", "attrs", "inputs"),
    [
        ("GatherV2", {}, [random(ROWS), [3, 100], 0]),
        ("GatherNd", {}, [random(ROWS), [[0, -1]]]),
        ("UnsortedSegmentSum", {}, [random([2, 3]), [0, 5], 5]),
        ("SparseSoftmaxCrossEntropyWithLogits", {}, [random([2, 3]), [0, 255]]),
        ("FloorDiv", {}, [[1, 2], [1, 0]]),
        ("CheckNumerics", {"message": "loss"}, [[1, np.nan]]),
    ],
)
def test_values_that_tensorflow_rejects(op_type, attrs, inputs):
    with pytest.raises(tf.errors.InvalidArgumentError):
        named(op_type)[0](*inputs, *attrs.values())
    with pytest.raises(InvalidArgument):
        translated(op_type, attrs, inputs)


@pytest.mark.parametrize(
    ("op_type", "attrs", "inputs"),
    [
        (
            "MaxPool",
            {"ksize": [1, 1, 1, 2], "strides": [1, 1, 1, 2], "padding": "VALID"},
            [random(IMAGE)],
        ),
        (
            "AvgPool",
            {"ksize": [1, 13, 1, 1], "strides": [1] * 4, "padding": "VALID"},
            [random(IMAGE)],
        ),
        ("Cast", {"DstT": torch.bfloat16, "Truncate": True}, [random(IMAGE)]),
        ("CropAndResize", {"method": "bilinear"}, [random(IMAGE), BOXES[:1], [2], [3, 3]]),
        ("Abs", {}, [[1j]]),
        ("Max", {}, [np.zeros((0, 3)), 0]),
    ],
)
def test_calls_that_are_left_to_tensorflow(op_type, attrs, inputs):
    with pytest.raises(Untranslatable):
        translated(op_type, attrs, inputs)
