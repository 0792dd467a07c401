"""One op type with its attributes, which can run in TensorFlow or through its translation."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

from ...diagnostics.source_location import SourceLocation, locate_in_stack
from ..ops import TRANSLATIONS, UPDATES
from .attributes import Attributes, for_translation


class Kernel:
    """In a graph it has a name, and the stack that made it. An eager op has the running stack."""

    def __init__(
        self, op_type: str, attrs: Attributes, outputs: int, name: str = "",
        stack: Callable[[], Sequence[tuple[str, int]]] = tuple,
    ) -> None:  # fmt: skip
        self.type, self.attrs, self.outputs = op_type, attrs, outputs
        self.name, self._stack = name, stack
        self.translation = (
            UPDATES[op_type].translation if op_type in UPDATES else TRANSLATIONS.get(op_type)
        )

    def like(self, op_type: str, outputs: int = 1, **attrs: Any) -> "Kernel":
        """Return another op that does part of this one's work, and so has its line."""
        kernel = Kernel(op_type, attrs, outputs, self.name)
        vars(kernel)["location"] = self.location
        return kernel

    @cached_property
    def flat_attrs(self) -> tuple[Any, ...]:
        return tuple(chain(*self.attrs.items()))

    @cached_property
    def torch_attrs(self) -> dict[str, Any]:
        return for_translation(self.type, self.attrs)

    @cached_property
    def location(self) -> SourceLocation:
        return locate_in_stack(self.type, self._stack(), self.name)
