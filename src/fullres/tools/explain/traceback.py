"""Finds, in the traceback around a failure, what was run and the user's last line."""

import re
from dataclasses import dataclass
from typing import NamedTuple

_HEADER = re.compile(r"Traceback\s*\(most\s*recent\s*call\s*last\)")
_FRAME = re.compile(  # curly quotes in a Windows code page arrive as U+FFFD
    r'File\s*["\ufffd]([^"]{1,500}?)["\ufffd],\s*line\s*(\d{1,9})(?:,\s*in\s*(<module>|\w+))?'
)
_INSTALLED = re.compile(r"[\\/](?:site|dist)-packages[\\/]")
_STANDARD = re.compile(r"[\\/]lib(?:64)?[\\/]python[\d.]+[\\/]|\\[Ll]ib\\|^<")
_CONSOLE_SCRIPT = re.compile(
    r"(?:/bin/|\\Scripts\\)([\w-]+?)(?:\.exe(?:\\__main__\.py)?|-script\.py)?$"
)
_NOTEBOOK = re.compile(r"Cell\s*In\s*\[|<ipython-input-|ipykernel_\d|ipython-input-\d")
_DEBUGGER = re.compile(r"pydev|debugpy")
_EVALUATION = re.compile(r"(?:^|_)(?:val|valid\w*|eval\w*|test|predict|inference)(?:_|$)")


class _Frame(NamedTuple):
    path: str
    line: str
    function: str

    @property
    def is_users(self) -> bool:
        return not any(each.search(self.path) for each in (_INSTALLED, _STANDARD, _DEBUGGER))


@dataclass(frozen=True)
class ErrorSite:
    program: tuple[str, ...] = ()  # what follows `fullres run`; empty if the log does not say
    place: str | None = None
    in_notebook: bool = False
    in_evaluation: bool = False


def find_site(before: str, after: str) -> ErrorSite:
    # Line ends may fall inside a path. Python indents what follows a frame, so nothing else joins.
    before, after = before.replace("\n", ""), after.replace("\n", "")
    tracebacks = [frames for part in _HEADER.split(before) if (frames := _frames(part))]
    if not tracebacks and (frames := _frames(after)):
        # VS Code prints the message first, and then the frames from the inside out.
        tracebacks = [frames[::-1] if "Exception has occurred" in before[-200:] else frames]
    last = tracebacks[-1] if tracebacks else []
    users = [frame for frame in last if frame.is_users]
    # A worker's traceback starts inside a library; the main process's comes before it.
    programs = (_program(frames) for frames in reversed(tracebacks))
    return ErrorSite(
        program=next(filter(None, programs), ()),
        place=f"{users[-1].path}, line {users[-1].line}" if users else None,
        in_notebook=bool(_NOTEBOOK.search(before)),
        in_evaluation=any(_EVALUATION.search(frame.function) for frame in users),
    )


def innermost_package(before: str) -> str:
    """Returns the installed package of the last frame, or "" if that frame is not in one."""
    paths = [frame.path for frame in _frames(before.replace("\n", ""))]
    parts = _INSTALLED.split(paths[-1]) if paths else []
    return re.split(r"[\\/.]", parts[-1])[0] if parts[1:] else ""


def _frames(text: str) -> list[_Frame]:
    return [_Frame(*found) for found in _FRAME.findall(text)]


def _program(frames: list[_Frame]) -> tuple[str, ...]:
    as_module = False
    for frame in frames:
        if _DEBUGGER.search(frame.path):
            as_module = False
        elif "runpy" in frame.path:
            as_module = frame.function != "_run_module_code" and (
                as_module or frame.function == "_run_module_as_main"
            )
        elif script := _CONSOLE_SCRIPT.search(frame.path):
            return (script[1],)
        elif as_module and _INSTALLED.search(frame.path):
            inside = _INSTALLED.split(frame.path)[-1].removesuffix(".py")
            return ("-m", re.sub(r"[\\/]", ".", inside).removesuffix(".__main__"))
        else:
            # Outside site-packages, a module's path does not tell where its package starts.
            return (frame.path,) if frame.is_users and not as_module else ()
    return ()
