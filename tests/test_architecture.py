import ast
from pathlib import Path

import fullres

ROOT = Path(fullres.__file__).parent
PARTS = ["front", "capture", "schedule", "rules", "store", "geometry", "sizes", "errors"]


def modules():
    for path in ROOT.rglob("*.py"):
        if not (path.parent == ROOT and path.name.startswith("__")):
            yield path.relative_to(ROOT).with_suffix("").parts, ast.parse(path.read_text("utf-8"))


def test_imports_point_down():
    edges = {
        (name[0], node.module.split(".")[0])
        for name, tree in modules()
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and node.module and node.level == len(name)
    }
    assert ("capture", "schedule") in edges
    assert [edge for edge in edges if PARTS.index(edge[0]) > PARTS.index(edge[1])] == []


def test_private_pytorch_stays_in_one_module():
    users = {
        name
        for name, tree in modules()
        for node in ast.walk(tree)
        if (isinstance(node, ast.Attribute) and ast.unparse(node).startswith("torch._"))
        and not node.attr.startswith("__")
    }
    assert users == {("capture", "internals")}
