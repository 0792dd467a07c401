"""The table of translations, and what a translation may expect of its arguments."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor

Attrs = dict[str, Any]
Static = NDArray[Any]
F = TypeVar("F", bound=Callable[..., Any])

# PyTorch has little arithmetic for the unsigned types, and its own conventions for complex ones.
_ONLY_MOVED = {torch.uint16, torch.uint32, torch.uint64, torch.complex64, torch.complex128}


class Untranslatable(Exception):
    """The translation does not cover these arguments, and has done no work."""


class InvalidArgument(ValueError):
    """TensorFlow's own kernel would reject these values with an `InvalidArgumentError`."""


@dataclass(frozen=True)
class Translation:
    """One op type as a function of its attributes and its flat inputs.

    `attrs` has every attribute, defaults included, with types as `torch.dtype`. Inputs are tensors
    on one device, with TensorFlow's order of axes and any strides. They are never written to, and
    a result may be a view of one. A negative position counts from the last input.
    """

    function: Callable[..., Tensor | tuple[Tensor, ...]]
    static: tuple[int, ...] = ()  # inputs that are NumPy arrays, such as shapes and axes
    shape_only: tuple[int, ...] = ()  # inputs of which nothing is read but `.shape`
    any_type: bool = False

    def __call__(self, attrs: Attrs, *inputs: Any) -> Tensor | tuple[Tensor, ...]:
        types = {x.dtype for x in inputs if isinstance(x, Tensor)}
        expect(self.any_type or not types & _ONLY_MOVED, "it has no arithmetic for this type")
        return self.function(attrs, *inputs)


TRANSLATIONS: dict[str, Translation] = {}


def translates(
    *op_types: str, static: Sequence[int] = (), shape_only: Sequence[int] = (),
    any_type: bool = False,
) -> Callable[[F], F]:  # fmt: skip
    """Register `function(attrs, *inputs)` for these op types."""

    def register(function: F) -> F:
        translation = Translation(function, tuple(static), tuple(shape_only), any_type)
        TRANSLATIONS.update(dict.fromkeys(op_types, translation))
        return function

    return register


def expect(condition: object, otherwise: str) -> None:
    """Leave the op to TensorFlow's own kernel unless `condition` holds."""
    if not condition:
        raise Untranslatable(otherwise)


def integers(numbers: Static) -> list[int]:
    """Return a static input of any rank as a flat list."""
    return numbers.ravel().tolist()


def is_strict(indices: Tensor) -> bool:
    """Return whether an index out of range is an error, as it is on a CPU but not on a GPU."""
    return indices.is_cpu


def within(indices: Tensor, limit: int, what: str) -> tuple[Tensor, Tensor | None]:
    """Return indices in `range(limit)`, and a mask of those that had to be moved into it, if any.

    A CUDA kernel would end the process at any other index.
    """
    if not indices.numel():
        return indices, None
    if limit and not is_strict(indices):
        moved = indices.long().clamp(0, limit - 1)
        return moved, moved != indices
    low, high = torch.stack(torch.aminmax(indices)).tolist()
    if low < 0 or high >= limit:
        raise InvalidArgument(f"{what} {low if low < 0 else high} is not in [0, {limit})")
    return indices, None
