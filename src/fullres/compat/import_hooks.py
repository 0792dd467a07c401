"""Acts on a module once the program has imported it, so that no program pays for the import."""

import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType

from wrapt import register_post_import_hook

Action = Callable[[ModuleType], None]
# wrapt cannot withdraw a hook, so it gets one per module, which runs the actions that still wait.
_waiting: dict[str, dict[object, Action]] = {}


def when_imported(name: str, act: Action) -> Callable[[], object]:
    """Call `act(module)` now, or else after the module's import. Return a way to cancel that."""
    if (module := sys.modules.get(name)) is not None:
        act(module)
        return lambda: None
    is_first, key = name not in _waiting, object()
    actions = _waiting.setdefault(name, {})
    actions[key] = act
    if is_first:
        register_post_import_hook(partial(_run_actions, name), name)
    return partial(actions.pop, key, None)


def _run_actions(name: str, module: ModuleType) -> None:
    actions = _waiting.pop(name, {})
    while actions:  # One of them may cancel another.
        actions.pop(next(iter(actions)))(sys.modules.get(name, module))
