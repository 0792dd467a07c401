"""Works out which program a command line names, without running or importing any of it."""

import argparse
import os
import pkgutil
import shutil
import sys
import sysconfig
from dataclasses import dataclass
from importlib.metadata import entry_points
from importlib.util import find_spec
from typing import Literal

from ..errors import UsageError

USAGE = "(script.py | -m module | console-script) [its arguments]"


@dataclass(frozen=True)
class Target:
    """A program to run, with the `sys.argv` and `sys.path` that `python` would give it."""

    kind: Literal["file", "module", "archive", "entry point"]
    """An archive is a folder or a zip file with a `__main__.py`."""
    source: str
    """It is an absolute path, a module's name, or `module:function`."""
    argv: tuple[str, ...]
    path: tuple[str, ...]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-m", dest="is_module", action="store_true", help="the program is a module, as in python -m"
    )
    parser.add_argument(
        "program",
        nargs=argparse.REMAINDER,
        help="a script, a module or an installed command. All that follows it is its own",
    )


def locate(args: argparse.Namespace) -> Target:
    """Return the program that the arguments name, or raise `UsageError`."""
    words = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not words or not words[0]:
        raise UsageError(f"Name the program to run: {USAGE}.")
    name, *arguments = words
    if args.is_module:
        return _module(name, arguments)
    if os.path.isfile(name) or os.path.isfile(os.path.join(name, "__main__.py")):
        return _file(name, arguments)
    # After files, but before other folders: a project's folder often has its command's name.
    if command := _command(name, arguments):
        return command
    if os.path.isdir(name):
        raise UsageError(f"{name} is a folder with no __main__.py. Name a script in it.")
    if os.path.exists(name):  # a pipe, such as /dev/stdin
        return _file(name, arguments)
    _reject_interpreter(name)
    raise UsageError(
        f"Cannot find {name}: it is neither a file nor a command installed for {sys.executable}."
    )


def _module(name: str, arguments: list[str]) -> Target:
    if name.endswith(".py") and os.path.isfile(name):
        raise UsageError(f"{name} is a file, not a module's name. Leave out -m.")
    path = _path_from(os.getcwd())
    # Finding a submodule would run its package, so that is left to the launcher.
    top, ours = name.partition(".")[0], sys.path[:]
    sys.path[:] = path
    try:
        found = top not in ("", "__main__") and find_spec(top) is not None
    finally:
        sys.path[:] = ours
    if not found:
        raise UsageError(f"No module named {name} for {sys.executable}.")
    return Target("module", name, ("-m", *arguments), path)


def _file(name: str, arguments: list[str]) -> Target:
    _reject_interpreter(name)
    source, argv = os.path.join(os.getcwd(), name), (name, *arguments)
    if not os.access(source, os.R_OK):
        raise UsageError(f"Cannot read {name}: permission denied.")
    if name.endswith(".ipynb"):
        raise UsageError(f"{name} is a notebook. In its cells, use `with fullres.budget(...):`.")
    if (os.path.isfile(source) or os.path.isdir(source)) and pkgutil.get_importer(source):
        return Target("archive", source, argv, (source, *_path_from(None)))
    return Target("file", source, argv, _path_from(os.path.dirname(os.path.realpath(source))))


def _command(name: str, arguments: list[str]) -> Target | None:
    if os.path.dirname(name):
        return None
    scripts = sysconfig.get_path("scripts")
    wrapper = shutil.which(name, path=scripts) or shutil.which(name)
    # On Windows the wrapper is an .exe, which would start another process. Call what it calls.
    for entry in entry_points(group="console_scripts", name=name.removesuffix(".exe")):
        program = (wrapper or os.path.join(scripts, name)).removesuffix(".exe")
        source = f"{entry.module}:{entry.attr}"
        path = _path_from(os.path.dirname(program))
        return Target("entry point", source, (program, *arguments), path)
    if wrapper is None:
        return None
    _reject_interpreter(name)
    if wrapper.endswith(".py") or _has_python_shebang(wrapper):
        return _file(wrapper, arguments)
    raise UsageError(f"{wrapper} is not a Python program. Name the Python script that it starts.")


def _has_python_shebang(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            line = file.readline(512)
    except OSError:
        return False
    return line.startswith(b"#!") and b"python" in line


def _reject_interpreter(name: str) -> None:
    stem = os.path.basename(name).lower().removesuffix(".exe")
    if stem.rstrip("0123456789.") in ("python", "py"):
        raise UsageError(f"Leave out `{name}`: fullres takes its place. Give {USAGE}.")


def _path_from(first: str | None) -> tuple[str, ...]:
    """Return `sys.path`, with the entry that Python made for fullres replaced by `first`."""
    if sys.flags.isolated or getattr(sys.flags, "safe_path", False):
        return tuple(sys.path)
    return (*([first] if first else []), *sys.path[1:])
