"""The folders are layers, and imports only point down through them."""

import ast
from collections import defaultdict
from functools import cache
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

import fullres

ROOT = Path(fullres.__file__).parent
# These run from the top to the bottom. A folder may import those in its own line and below.
LAYERS = [
    "__init__ __main__",
    "cli",
    "tools",
    "launch",
    "api decorator",
    "tensorflow io",
    "compat",
    "diagnostics",
    "dispatch",
    "runtime",
    "planner",
    "ops",
    "devices",
    "memory",
    "ir",
    "errors sizes version",
]
DEPTH = {folder: depth for depth, line in enumerate(LAYERS) for folder in line.split()}


@cache
def modules():
    """Return the syntax tree of each module, by a name such as `fullres.ops.__init__`."""
    return {
        ".".join(("fullres", *path.relative_to(ROOT).with_suffix("").parts)): ast.parse(
            path.read_text("utf-8")
        )
        for path in ROOT.rglob("*.py")
    }


def imports_of(name):
    """Return the package's modules that one imports, also in functions or only for their types."""
    found = set()
    for node in ast.walk(modules()[name]):
        if isinstance(node, ast.Import):
            wanted = [[alias.name] for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), name.rpartition(".")[0])
            wanted = [[f"{base}.{alias.name}", base] for alias in node.names]
        else:
            continue
        for guesses in wanted:
            files = [file for guess in guesses for file in (guess, f"{guess}.__init__")]
            found.update([file for file in files if file in modules()][:1])
    return found - {name}


def folder_of(name):
    return name.split(".")[1]


def test_every_folder_has_a_layer():
    assert set(map(folder_of, modules())) == set(DEPTH)


def test_imports_point_down():
    upward = [
        f"{name} imports {imported}"
        for name in modules()
        for imported in imports_of(name)
        if DEPTH[folder_of(imported)] < DEPTH[folder_of(name)]
    ]
    assert not upward, "\n".join(sorted(upward))


def test_the_folders_of_dispatch_import_downwards():
    order = ["files", "engine", "policy", "offload", "execute", "calls", "storage", "pytorch"]

    def depth(name):
        _, *folders, _ = name.split(".")
        return order.index(folders[1]) if folders[1:] else -1

    inside = {name for name in modules() if folder_of(name) == "dispatch"}
    assert not [(a, b) for a in inside for b in imports_of(a) & inside if depth(b) < depth(a)]


def test_no_imports_form_a_circle():
    try:
        TopologicalSorter({name: imports_of(name) for name in modules()}).prepare()
    except CycleError as error:
        pytest.fail(" is imported by ".join(error.args[1]))


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for name, tree in modules().items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(name)
    assert not {name: places for name, places in homes.items() if len(places) > 1}


def test_private_pytorch_stays_in_one_module():
    users = {
        name
        for name, tree in modules().items()
        for node in ast.walk(tree)
        if (isinstance(node, ast.Attribute) and ast.unparse(node).startswith("torch._"))
        and not node.attr.startswith("__")
    }
    assert users == {"fullres.dispatch.pytorch.torch_private"}
