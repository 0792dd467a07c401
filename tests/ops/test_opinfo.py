"""PyTorch's own samples for every op, with tiles of two elements, forward and backward.

In half precision a result must be as close to the float64 one as the plain result is, and an
input that PyTorch refuses must be refused alike. By default each op gets a few samples.
FULLRES_SAMPLES=40 asks for more.
"""

import os
import warnings

import pytest
import torch
from harness import tiled
from torch.utils._pytree import tree_leaves, tree_map_only

from fullres.dispatch.execute import lazy
from fullres.ops.registry import Unsupported

pytest.importorskip("expecttest")
op_db = pytest.importorskip("torch.testing._internal.common_methods_invocations").op_db
# That import forbids setting backend flags, for every test in the process.
torch.backends.flags_frozen.__globals__["__allow_nonbracketed_mutation_flag"] = True

SAMPLES = int(os.environ.get("FULLRES_SAMPLES", 2))
# Rules that hand some of the samples to the stock kernel, on whole tensors.
KNOWN_GAPS = {
    "bernoulli normal randint_like randn_like uniform": "too few elements to draw in chunks",
    "linalg_vector_norm": "order zero",
    "masked_scatter": "a mask larger than its input",
    "native_group_norm native_group_norm_backward": "no spatial axis",
    "reflection_pad2d reflection_pad2d_backward": "a negative pad",
    "replication_pad2d replication_pad2d_backward": "a negative pad",
    "nll_loss_forward": "no batch axis",
    "sort": "a single line",
}
NOT_COMPARABLE = {
    # They return uninitialised memory.
    "empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided",
    "resize_", "resize_as_",
    # They show the storage, and the copies below do not keep the samples' storages.
    "as_strided", "as_strided_copy", "as_strided_scatter",
}  # fmt: skip
HALF_TYPES = torch.float16, torch.bfloat16
OPS = [
    op
    for op in op_db
    if torch.float64 in op.supported_dtypes("cpu")
    and op.name not in NOT_COMPARABLE
    and "jiterator" not in op.name
]


@pytest.fixture
def declined(monkeypatch):
    """The ops whose rule refused a call. Scalars, and empty or sparse tensors, do not count."""
    names, build = set(), lazy.build

    def watched(storages, info, rule, args, *rest):
        try:
            return build(storages, info, rule, args, *rest)
        except Unsupported:
            tensors = [t for t in tree_leaves(args) if isinstance(t, torch.Tensor)]
            if all(is_ordinary(t) for t in tensors) and tensors and tensors[0].numel() > 1:
                names.add(info.name)
            raise

    monkeypatch.setattr(lazy, "build", watched)
    return names


def is_ordinary(tensor):
    return tensor.layout == torch.strided and tensor.numel()


def evaluate(op, sample, dtype=None):
    leaves = []

    def fresh(tensor):
        if tensor.layout != torch.strided:
            return tensor.detach().requires_grad_(tensor.requires_grad)
        wider = dtype if dtype and tensor.dtype in HALF_TYPES else tensor.dtype
        leaves.append(tensor.detach().to(wider).requires_grad_(tensor.requires_grad))
        return leaves[-1].clone()  # under a budget, this makes it virtual

    x, args, kwargs = tree_map_only(torch.Tensor, fresh, (sample.input, sample.args, sample.kwargs))
    torch.manual_seed(0)
    results = [y for y in tree_leaves(op(x, *args, **kwargs)) if isinstance(y, torch.Tensor)]
    smooth = [y for y in results if y.requires_grad and y.layout == torch.strided]
    if smooth:
        seeds = [(torch.arange(y.numel()) * 5 % 7 - 3.25).view(y.shape).to(y.dtype) for y in smooth]
        torch.autograd.backward(smooth, seeds)
    return [y.detach() for y in results] + [leaf.grad for leaf in leaves]


def spread(samples):
    samples = [s for s in samples if sum(t.numel() for t in tensors_of(s)) < 20_000]
    return samples[:: -max(1, len(samples) // SAMPLES)][:SAMPLES]


def tensors_of(sample):
    return [t for t in tree_leaves((sample.input, sample.args)) if isinstance(t, torch.Tensor)]


def name_of(op):
    return f"{op.name}.{op.variant_test_name}".strip(".")


def compared(op, dtype):
    """Yield each sample, with the results of plain PyTorch and those under a budget."""
    warnings.simplefilter("ignore")
    differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    for sample in spread(op.sample_inputs("cpu", dtype, requires_grad=differentiable)):
        try:
            want = evaluate(op, sample)
        except (RuntimeError, NotImplementedError):
            continue  # such as a decomposition whose gradient is not defined for these seeds
        largest = max([t.nbytes for t in tensors_of(sample) if not t.is_sparse_csr] + [0])
        with tiled(max(2 * dtype.itemsize, largest // 6)):
            got = evaluate(op, sample)
        yield sample, want, got


def supporting(*dtypes, marks=()):
    return [
        pytest.param(op, dtype, id=f"{name_of(op)}-{dtype}", marks=marks)
        for op in OPS
        for dtype in dtypes
        if dtype in op.supported_dtypes("cpu")
    ]


@pytest.mark.one_in(5)
@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "dtype"),
    supporting(torch.float64) + supporting(torch.complex128, marks=pytest.mark.heavy),
)
def test_samples(op, dtype, declined):
    for sample, want, got in compared(op, dtype):
        torch.testing.assert_close(
            got, want, rtol=1e-6, atol=1e-8, equal_nan=True,
            msg=lambda text, sample=sample: f"{text}\n{sample.summary()}",
        )  # fmt: skip
    assert dtype.is_complex or declined <= set(" ".join(KNOWN_GAPS).split()), declined


@pytest.mark.slow
@pytest.mark.heavy
@pytest.mark.parametrize(("op", "dtype"), supporting(*HALF_TYPES))
def test_samples_in_half_precision(op, dtype):
    for sample, wanted, found in compared(op, dtype):
        for place, (want, got) in enumerate(zip(wanted, found, strict=True)):
            if not (difference := difference_of(got, want)):
                continue
            exact, finite = evaluate(op, sample, torch.float64)[place], want.isfinite()
            assert got.dtype == want.dtype in HALF_TYPES, difference
            alike = torch.isclose(got, want, equal_nan=True)
            plain = (want - exact).abs().where(finite, 0).max()  # a kernel may overflow on its way
            rounding = torch.finfo(dtype).eps * exact.abs().nan_to_num(0, 0).max()
            near = (got - exact).abs() <= 2 * (plain + rounding)
            assert (alike | near).all(), f"{difference}\n{sample.summary()}"


def difference_of(got, want):
    try:
        torch.testing.assert_close(got, want, equal_nan=True)
    except AssertionError as error:
        return str(error)


def refusal(op, sample):
    try:
        op(sample.input, *sample.args, **sample.kwargs)
    except Exception as error:
        return type(error)


@pytest.mark.one_in(3)
@pytest.mark.slow
@pytest.mark.parametrize("op", [op for op in op_db if op.error_inputs_func], ids=name_of)
def test_error_inputs(op):
    warnings.simplefilter("ignore")
    for case in op.error_inputs("cpu"):
        want = refusal(op, case.sample_input)
        with tiled(2):
            got = refusal(op, case.sample_input)
        assert got is want, f"{case.error_regex}\n{case.sample_input.summary()}"
