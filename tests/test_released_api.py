"""What version 0.1.0 offered must keep working. Never change the files in `released/`.

`interface.json` is what `interface()` below returned for that version (commit 6d00e69), and
`report.json` is a file that its `fullres run --report` wrote. `images/` is from the first `imwrite`
(commit 5fa52da).
"""

import argparse
import dataclasses
import inspect
import json
import shutil
import subprocess
import sys
import typing
from importlib.metadata import entry_points
from pathlib import Path

import pytest
import torch

import fullres

FOLDER = Path(__file__).with_name("released")
RELEASED = json.loads((FOLDER / "interface.json").read_bytes())
PROTOCOLS = ("__enter__", "__exit__", "__call__", "__bool__", "_repr_html_")


def parameters(function):
    """Each as it is written, such as "tile=None", with the `*` before keyword-only ones."""
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return [f"*, {each}" if each.kind is each.KEYWORD_ONLY else str(each) for each in bare]


def fields(kind, prefix=""):
    """The attributes of a result, with those of the records in it, such as "times.waiting"."""
    hints = typing.get_type_hints(kind)
    for field in dataclasses.fields(kind):
        if not field.name.startswith("_"):
            yield prefix + field.name
            for inner in (hints[field.name], *typing.get_args(hints[field.name])):
                if dataclasses.is_dataclass(inner):
                    yield from fields(inner, f"{prefix}{field.name}.")


def commands(parser):
    (choice,) = [each for each in parser._actions if isinstance(each, argparse._SubParsersAction)]
    return {
        name: {
            " ".join(action.option_strings) or action.dest: [action.nargs, action.default]
            for action in each._actions
        }
        for name, each in {"": parser, **choice.choices}.items()
    }


def interface(parser):
    found = {"calls": {}, "fields": {}, "bases": {}, "commands": commands(parser)}
    for name in fullres.__all__:
        item = getattr(fullres, name)
        if not inspect.isclass(item):
            found["calls"][name] = parameters(item)
        elif issubclass(item, Exception):
            found["bases"][name] = [base.__name__ for base in item.__mro__]
        else:
            for key, method in inspect.getmembers(item, inspect.isroutine):
                if not key.startswith("_") or key in PROTOCOLS:
                    found["calls"][f"{name}.{key}"] = parameters(method)
            if dataclasses.is_dataclass(item):
                found["calls"][name] = parameters(item)
                found["fields"][name] = list(fields(item))
    return found | {"names": sorted(fullres.__all__)}


@pytest.fixture(scope="module")
def today():
    from fullres.cli.main import _parser

    return interface(_parser())


def test_the_public_names(today):
    assert today["names"] == sorted(
        [*RELEASED["names"], "ImageInfo", "iminfo", "imread", "imwrite"]
    )


@pytest.mark.parametrize("name", RELEASED["calls"])
def test_a_call_takes_the_same_arguments(today, name):
    old, new = RELEASED["calls"][name], today["calls"][name]
    positional = [each for each in old if not each.startswith("*")]
    assert new[: len(positional)] == positional
    assert set(old) <= set(new)
    assert all("=" in each for each in new if each not in old)


@pytest.mark.parametrize("part", ["fields", "bases"])
def test_results_keep_their_fields_and_errors_their_bases(today, part):
    for name, old in RELEASED[part].items():
        assert set(old) <= set(today[part][name]), name


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_a_command_keeps_its_flags_and_defaults(today, command):
    old, new = RELEASED["commands"][command], today["commands"][command]
    assert {flag: new.get(flag) for flag in old} == old


def test_both_ways_to_start_the_command(capsys):
    log = "RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB"
    command = [sys.executable, "-m", "fullres", "explain", "--json"]
    done = subprocess.run(command, input=log, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["requested_bytes"] == 2 << 30
    (script,) = entry_points(group="console_scripts", name="fullres")
    assert script.load()([]) == 2
    assert "usage: fullres" in capsys.readouterr().err


def leaves(data, path=()):
    if isinstance(data, (dict, list)):
        for key, item in data.items() if isinstance(data, dict) else enumerate(data):
            yield from leaves(item, (*path, key))
    else:
        yield path, data


def test_a_report_of_that_version_opens_whole():
    stored = json.loads((FOLDER / "report.json").read_bytes())
    report = fullres.Report.load(FOLDER / "report.json")
    assert set(leaves(stored)) <= set(leaves(report.to_json()))
    assert report.lines[0].op == stored["lines"][0]["op"]
    assert report.ops_whole[0].op == "sort"
    assert report.warnings[0].message in str(report)
    assert "ValueError: no more data" in report.to_html()


@pytest.mark.parametrize("name", ["a.ome.tif", "a.ome.zarr", "a.zarr"])
def test_an_image_of_the_first_imwrite_opens_whole_and_can_be_replaced(tmp_path, name):
    pytest.importorskip("zarr" if name.endswith("zarr") else "tifffile")
    path = shutil.copytree(FOLDER / "images", tmp_path / "images") / name
    want = (torch.arange(520 * 6 * 3) % 251).byte().view(520, 6, 3)
    want = want.permute(2, 0, 1) if name == "a.ome.zarr" else want
    assert fullres.imread(path).equal(want)
    info = fullres.iminfo(path, 1)
    assert (info.pixel_size, fullres.imread(path, 1).numel()) == ((0.5, 0.5), want.numel() // 4)
    fullres.imwrite(path, want // 2, like=path)
    assert fullres.imread(path).equal(want // 2)
