"""Checks that the installed libraries have what each of fullres's patches needs."""

from collections.abc import Iterator

from ...api import PATCHES
from ...compat.declaration import UPGRADE
from .finding import Finding


def examine() -> Iterator[Finding]:
    states = {patch: patch.examine() for patch in PATCHES}
    applied = [patch.subject for patch, missing in states.items() if missing == []]
    unused = [patch.subject for patch, missing in states.items() if missing is None]
    facts = {"applied": applied, "not_installed": unused}
    yield Finding("patches", f"{len(applied)} apply, for {', '.join(applied)}", facts=facts)
    for patch, missing in states.items():
        if missing:
            effect = patch.otherwise or "No budget can start."
            text = f"{patch.subject} needs {missing[0]}, which is missing. {effect} {UPGRADE}"
            yield Finding("patches", text, is_problem=True, facts={patch.subject: missing})
