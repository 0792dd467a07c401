"""Hooks into TensorFlow once the program has imported it, so that no other program pays for it."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType

import psutil

from ..compat.import_hooks import when_imported
from ..diagnostics.warn import WarnOnce
from ..dispatch.session import Session

_OLDEST = 2, 10


@contextmanager
def serving_tensorflow(session: Session) -> Iterator[None]:
    """Run TensorFlow's large ops in the session's engine."""
    # This early, a process that `fullres run` has started holds little else than PyTorch.
    loaded = 0 if "tensorflow" in sys.modules else psutil.Process().memory_info().rss
    with ExitStack() as hooks:

        def install(module: ModuleType) -> None:
            release = getattr(module, "__version__", None)
            if release is None:  # This is a stub, or an empty folder that has the name.
                return
            try:
                if tuple(map(int, release.split(".")[:2])) < _OLDEST:
                    raise ImportError("it is older than 2.10")
                from .entry.hooks import hooking
            except (ImportError, AttributeError) as error:
                _warn_unsupported(release, error)
            else:
                hooks.enter_context(hooking(session, loaded))

        hooks.callback(when_imported("tensorflow", install))
        yield


def _warn_unsupported(release: str, reason: Exception) -> None:
    """Warn and go on, since a PyTorch program may import TensorFlow for its logs alone."""
    message = (
        f"The budget does not apply to TensorFlow {release}, because fullres cannot serve that "
        f"release ({reason}). Install TensorFlow 2.10 or later, which runs scripts for 1.x through "
        "`tensorflow.compat.v1`. If yours is newer than this fullres, upgrade fullres."
    )
    WarnOnce(message).give()
