"""Declares what each patch needs of another library, so that a new release breaks no budget."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec

from ..diagnostics.warn import WarnOnce
from ..dispatch.pytorch import torch_private
from ..dispatch.session import Extension, Session
from .import_hooks import when_imported

UPGRADE = "To get it back, upgrade that library or fullres, whichever is older."
_warnings: dict[str, WarnOnce] = {}  # A process gives each once, however many budgets it enters.


@dataclass(frozen=True, eq=False)
class Patch:
    """A change to another library, which holds for the life of a session."""

    apply: Extension
    subject: str  # what it serves, in the user's words
    needs: Sequence[str] = ()  # dotted names, with "|" between those of which one will do
    otherwise: str | None = None  # what happens without it, or None if no budget can do without
    after: str | None = None  # a module whose import it waits for

    @contextmanager
    def __call__(self, session: Session) -> Iterator[None]:
        with ExitStack() as undo:
            if self.after is None:
                self._apply(session, undo)
            else:
                undo.callback(when_imported(self.after, lambda _: self._apply(session, undo)))
            yield

    def missing(self) -> list[str]:
        """Return the names that it needs and cannot find."""
        choices = [name.split("|") for name in self.needs]
        return [names[0] for names in choices if torch_private.missing_names(names) == names]

    def examine(self) -> list[str] | None:
        """Import its library and return what is `missing`, or None if that is not installed."""
        if self.after is not None:
            if find_spec(self.after.partition(".")[0]) is None:
                return None
            import_module(self.after)
        return self.missing()

    def _apply(self, session: Session, undo: ExitStack) -> None:
        if not (missing := self.missing()):
            undo.enter_context(self.apply(session))
        elif self.otherwise is None:
            torch_private.require_names(missing)
        else:
            message = (
                f"Support for {self.subject} is off, because {missing[0]} does not exist in the "
                f"installed version. {self.otherwise} {UPGRADE}"
            )
            _warnings.setdefault(message, WarnOnce(message)).give()


def patch(
    subject: str, needs: Sequence[str] = (), otherwise: str | None = None, after: str | None = None
) -> Callable[[Extension], Patch]:
    """Declare a function that takes the session and returns a context manager as a `Patch`."""
    return partial(Patch, subject=subject, needs=needs, otherwise=otherwise, after=after)
