"""Tells the user of `fullres run` when the program trains in JAX.

An import says nothing, since Keras and transformers import it. Taking a gradient does.
"""

import sys
from contextlib import suppress
from functools import wraps
from types import ModuleType
from typing import Any

from ..compat.import_hooks import when_imported
from ..compat.patch import wrap


class OtherFrameworks:
    def __init__(self) -> None:
        self.warning = ""  # empty until it has been printed
        self._stderr = sys.stderr

    def install(self) -> None:
        when_imported("jax", self._jax)

    def _jax(self, module: ModuleType) -> None:
        def transform(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            function = original(*args, **kwargs)  # a library may make one that it never calls
            return wraps(function)(lambda *a, **k: self._warn_and_call(function, *a, **k))

        if hasattr(module, "vjp"):
            wrap(module, "vjp", self._warn_and_call)
        for name in ("grad", "value_and_grad"):
            if hasattr(module, name):
                wrap(module, name, transform)

    def _warn_and_call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self.warning:
            self.warning = (
                "fullres: this program trains in JAX, where the budget cannot apply: "
                "fullres runs PyTorch and TensorFlow code. A Keras 3 program can switch to either "
                "with KERAS_BACKEND, as docs/tensorflow.md in its manual shows."
            )
            with suppress(OSError, ValueError):
                print(self.warning, file=self._stderr, flush=True)
        return function(*args, **kwargs)
