"""Runs a program in this process as `python` would. It knows nothing of budgets.

`runpy` will not do: it takes `__main__` and `sys.argv[0]` back when the program returns, while
threads and exit handlers still need them, and it leaves its frames in tracebacks.
"""

import builtins
import io
import pkgutil
import sys
import traceback
from dataclasses import dataclass
from functools import reduce
from importlib.machinery import ModuleSpec, SourceFileLoader, SourcelessFileLoader
from importlib.util import find_spec
from types import CodeType, ModuleType

from ..errors import UsageError
from .resolve import Target

_IMPORT_MACHINERY = ("<frozen importlib", "<frozen zipimport")


@dataclass(frozen=True)
class Outcome:
    """How the program ended. It holds none of the program's frames, and so none of its tensors."""

    status: int
    interrupted: bool = False
    error: str | None = None
    """These are the last lines of its traceback."""

    def conclude(self) -> int:
        """Return the exit status for a subcommand's `main`, or raise Ctrl-C again."""
        if self.interrupted:
            raise KeyboardInterrupt
        return self.status


class _NothingToRun(UsageError):
    """The launcher's own error. A `UsageError` that the program raises gets a traceback instead."""


def launch(target: Target) -> Outcome:
    """Run `target`, and print what `python` would print of its end.

    `sys.argv`, `sys.path` and `__main__` stay the program's afterwards.
    """
    main = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    if sys.version_info < (3, 14):
        main.__annotations__ = {}
    sys.modules["__main__"] = main
    sys.argv[:], sys.path[:] = target.argv, target.path
    try:
        _execute(target, main)
        return Outcome(0)
    except _NothingToRun:
        raise
    except SystemExit as request:
        return _exit(request)
    except BaseException as error:
        uncaught = [error]
    # Outside the handler, so that a hook's own errors are not chained to this one. Popped, because
    # this frame is in the traceback: a name here would make a cycle that keeps all frames alive.
    return _crash(uncaught.pop())


def _execute(target: Target, main: ModuleType) -> None:
    if target.kind == "entry point":
        module, _, function = target.source.partition(":")
        __import__(module)
        sys.exit(reduce(getattr, function.split("."), sys.modules[module])())  # type: ignore
    if target.kind == "file":
        code = _load_file(target.source, main)
    elif target.kind == "module":
        spec = _find_module(target.source)
        code = _load_spec(spec, main)
        sys.argv[0] = spec.origin or target.source
    else:
        code = _load_spec(_find_in_archive(target.source), main)
    exec(code, vars(main))


def _load_file(path: str, main: ModuleType) -> CodeType:
    # With no `__spec__`, a spawned worker imports the program again from `__file__`.
    vars(main).update(__file__=path, __cached__=None)
    if path.endswith(".pyc"):
        main.__loader__ = compiled = SourcelessFileLoader("__main__", path)
        return _require(compiled.get_code("__main__"), path)
    main.__loader__ = SourceFileLoader("__main__", path)
    with io.open_code(path) as file:
        return compile(file.read(), path, "exec", dont_inherit=True)


def _load_spec(spec: ModuleSpec, main: ModuleType) -> CodeType:
    vars(main).update(
        __file__=spec.origin,
        __cached__=spec.cached,
        __loader__=spec.loader,
        __package__=spec.parent,
        __spec__=spec,
    )
    get_code = getattr(spec.loader, "get_code", None)
    return _require(get_code(spec.name) if get_code else None, spec.name)


def _require(code: CodeType | None, name: str) -> CodeType:
    if code is None:
        raise _NothingToRun(f"{name} has no Python code to run.")
    return code


def _find_module(name: str) -> ModuleSpec:
    spec = _find(name)
    if spec is None:
        raise _NothingToRun(f"No module named {name} for {sys.executable}.")
    if spec.submodule_search_locations is not None:
        spec = _find(f"{name}.__main__")
        if spec is None:
            raise _NothingToRun(f"{name} is a package with no __main__.py. Name a module in it.")
    return spec


def _find(name: str) -> ModuleSpec | None:
    """Return a module's spec, or None if it is missing. Its package's errors pass through."""
    if parent := name.rpartition(".")[0]:
        if _find(parent) is None:
            return None
        __import__(parent)
        if not hasattr(sys.modules[parent], "__path__"):
            return None
    return find_spec(name)


def _find_in_archive(path: str) -> ModuleSpec:
    finder = pkgutil.get_importer(path)
    spec = finder.find_spec("__main__") if finder else None
    if spec is None:
        raise _NothingToRun(f"{path} has no __main__.py.")
    return spec


def _exit(request: SystemExit) -> Outcome:
    if request.code is None or isinstance(request.code, int):
        return Outcome(int(request.code or 0))
    _say(request.code)
    return Outcome(1)


def _crash(error: BaseException) -> Outcome:
    _drop_our_frames(error)
    try:
        sys.excepthook(type(error), error, error.__traceback__)
    except SystemExit as request:
        return _exit(request)
    except BaseException as second:
        _drop_our_frames(second)
        for title, each in (
            ("Error in sys.excepthook:", second),
            ("\nOriginal exception was:", error),
        ):
            _say(title)
            sys.__excepthook__(type(each), each, each.__traceback__)
    words = "".join(traceback.format_exception_only(error)).strip()
    return Outcome(1, interrupted=isinstance(error, KeyboardInterrupt), error=words)


def _drop_our_frames(error: BaseException) -> None:
    entry = error.__traceback__
    while entry and (
        entry.tb_frame.f_globals is globals()
        or entry.tb_frame.f_code.co_filename.startswith(_IMPORT_MACHINERY)
    ):
        entry = entry.tb_next
    error.__traceback__ = entry


def _say(message: object) -> None:
    if sys.stderr is not None and not getattr(sys.stderr, "closed", False):
        print(message, file=sys.stderr)
