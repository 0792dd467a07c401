"""Ops whose every output element depends on the same element of each input."""

from collections.abc import Callable
from functools import partial, reduce

import torch
from torch import Tensor
from torch.nn import functional

from ...ops.registry import aten
from .layout import elementwise
from .registry import Attrs, InvalidArgument, expect, translates

_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


def _divide(x: Tensor, y: Tensor) -> Tensor:
    return x / y if x.is_floating_point() else torch.div(x, y, rounding_mode="trunc")


def _selu_grad(grad: Tensor, y: Tensor) -> Tensor:
    """Take the slope at zero from the right. Most of PyTorch's kernels take it from the left."""
    return grad * torch.where(y < 0, y + _SELU_SCALE * _SELU_ALPHA, _SELU_SCALE)


def _softplus(x: Tensor) -> Tensor:
    return functional.softplus(x, threshold=40 if x.dtype == torch.float64 else 20)


def _sign(x: Tensor) -> Tensor:
    return torch.where(x.isnan(), x, x.sign()) if x.is_floating_point() else x.sign()


# A gradient op's operands come in TensorFlow's order, in which `y` is the forward op's result.
_FORMULAS: dict[str, Callable[..., Tensor]] = {
    "Abs": torch.abs,
    "Acos": torch.acos,
    "Acosh": torch.acosh,
    "Add": torch.add,
    "AddN": lambda *terms: reduce(torch.add, terms),
    "AddV2": torch.add,
    "Asin": torch.asin,
    "Asinh": torch.asinh,
    "Atan": torch.atan,
    "Atan2": torch.atan2,
    "Atanh": torch.atanh,
    "BitwiseAnd": torch.bitwise_and,
    "BitwiseOr": torch.bitwise_or,
    "BitwiseXor": torch.bitwise_xor,
    "Ceil": torch.ceil,
    "ClipByValue": lambda x, low, high: torch.maximum(torch.minimum(x, high), low),
    "Cos": torch.cos,
    "Cosh": torch.cosh,
    "Digamma": torch.digamma,
    "DivNoNan": lambda x, y: (x / y).masked_fill(y == 0, 0),
    "Elu": functional.elu,
    "EluGrad": lambda grad, y: aten.elu_backward(grad, 1, 1, 1, True, y),
    "Erf": torch.erf,
    "Erfc": torch.erfc,
    "Exp": torch.exp,
    "Expm1": torch.expm1,
    "Floor": torch.floor,
    "Greater": torch.gt,
    "GreaterEqual": torch.ge,
    "Inv": torch.reciprocal,
    "Invert": torch.bitwise_not,
    "IsFinite": torch.isfinite,
    "IsInf": torch.isinf,
    "IsNan": torch.isnan,
    "Less": torch.lt,
    "LessEqual": torch.le,
    "Lgamma": torch.lgamma,
    "Log": torch.log,
    "Log1p": torch.log1p,
    "LogicalAnd": torch.logical_and,
    "LogicalNot": torch.logical_not,
    "LogicalOr": torch.logical_or,
    "Maximum": torch.maximum,
    "Minimum": torch.minimum,
    "Mul": torch.mul,
    "MulNoNan": lambda x, y: (x * y).masked_fill(y == 0, 0),
    "Neg": torch.neg,
    "OnesLike": torch.ones_like,
    "Pow": torch.pow,
    "Reciprocal": torch.reciprocal,
    "ReciprocalGrad": lambda y, grad: -grad * y * y,
    "Relu": torch.relu,
    "Relu6": lambda x: x.clamp(0, 6),
    "Relu6Grad": lambda grad, x: aten.hardtanh_backward(grad, x, 0, 6),
    "ReluGrad": lambda grad, x: aten.threshold_backward(grad, x, 0),
    "Rint": torch.round,
    "Round": torch.round,
    "Rsqrt": torch.rsqrt,
    "RsqrtGrad": lambda y, grad: -0.5 * grad * y**3,
    "SelectV2": torch.where,
    "Selu": torch.selu,
    "SeluGrad": _selu_grad,
    "Sigmoid": torch.sigmoid,
    "SigmoidGrad": lambda y, grad: aten.sigmoid_backward(grad, y),
    "Sign": _sign,
    "Sin": torch.sin,
    "Sinh": torch.sinh,
    "Softplus": _softplus,
    "SoftplusGrad": lambda grad, x: grad * x.sigmoid(),
    "Softsign": functional.softsign,
    "SoftsignGrad": lambda grad, x: grad / (1 + x.abs()) ** 2,
    "Sqrt": torch.sqrt,
    "SqrtGrad": lambda y, grad: 0.5 * grad / y,
    "Square": torch.square,
    "SquaredDifference": lambda x, y: (x - y).square(),
    "Sub": torch.sub,
    "Tan": torch.tan,
    "Tanh": torch.tanh,
    "TanhGrad": lambda y, grad: aten.tanh_backward(grad, y),
    "Xdivy": lambda x, y: (x / y).masked_fill(x == 0, 0),
    "Xlog1py": lambda x, y: (x * y.log1p()).masked_fill(x == 0, 0),
    "Xlogy": lambda x, y: (x * y.log()).masked_fill(x == 0, 0),
    "ZerosLike": torch.zeros_like,
}
_DIVISIONS: dict[str, Callable[..., Tensor]] = {
    "Div": _divide,
    "FloorDiv": lambda x, y: (x / y).floor() if x.is_floating_point() else x // y,
    "FloorMod": torch.remainder,
    "Mod": torch.fmod,
    "RealDiv": _divide,
    "TruncateDiv": partial(torch.div, rounding_mode="trunc"),
    "TruncateMod": torch.fmod,
}


def _by_formula(formula: Callable[..., Tensor], attrs: Attrs, *operands: Tensor) -> Tensor:
    return elementwise(formula, *operands)


def _by_division(formula: Callable[..., Tensor], attrs: Attrs, x: Tensor, y: Tensor) -> Tensor:
    if not y.is_floating_point() and not y.all():
        raise InvalidArgument("Integer division by zero")
    return elementwise(formula, x, y)


for _table, _apply in ((_FORMULAS, _by_formula), (_DIVISIONS, _by_division)):
    for _op_type, _formula in _table.items():
        translates(_op_type)(partial(_apply, _formula))


def _compared(formula: Callable[..., Tensor], attrs: Attrs, x: Tensor, y: Tensor) -> Tensor:
    """With shapes that do not match, TensorFlow may answer with one boolean."""
    matched = all(1 in (n, m) or n == m for n, m in zip(x.shape[::-1], y.shape[::-1]))
    expect(matched, "its shapes do not broadcast")
    return elementwise(formula, x, y)


translates("Equal")(partial(_compared, torch.eq))
translates("NotEqual")(partial(_compared, torch.ne))


@translates("LeakyRelu")
def leaky_relu(attrs: Attrs, x: Tensor) -> Tensor:
    return elementwise(functional.leaky_relu, x, negative_slope=attrs["alpha"])


@translates("LeakyReluGrad")
def leaky_relu_gradient(attrs: Attrs, grad: Tensor, x: Tensor) -> Tensor:
    return elementwise(
        lambda *both: aten.leaky_relu_backward(*both, attrs["alpha"], False), grad, x
    )


@translates("Select")
def select(attrs: Attrs, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """A vector of conditions chooses whole rows."""
    if condition.dim() == 1:
        condition = condition.view(-1, *[1] * (x.dim() - 1))
    return elementwise(torch.where, condition, x, y)


@translates("Cast", any_type=True)
def cast(attrs: Attrs, x: Tensor) -> Tensor:
    dtype = attrs["DstT"]
    expect(isinstance(dtype, torch.dtype) and not x.is_complex(), "it casts an unusual type")
    expect(not attrs.get("Truncate"), "it truncates")
    return elementwise(lambda view: view.to(dtype), x)


@translates("CheckNumerics", "CheckNumericsV2")
def check_numerics(attrs: Attrs, x: Tensor) -> Tensor:
    if not elementwise(torch.isfinite, x).all():
        kind = "NaN" if elementwise(torch.isnan, x).any() else "Inf"
        raise InvalidArgument(f"{attrs['message']} : Tensor had {kind} values")
    return x
