"""A library that has lost a private name costs one patch, and says so."""

import warnings
from dataclasses import replace

import pytest
import torch
from harness import assert_tiled, randn, tiled

import fullres
from fullres import api
from fullres.compat import declaration, raw_access, steps
from fullres.dispatch.pytorch import torch_private
from fullres.tools.doctor import patches


@pytest.fixture(autouse=True)
def no_warnings_given(monkeypatch):
    monkeypatch.setattr(declaration, "_warnings", {})
    if torch.__version__ < "2.8":  # It cannot stand aside.
        for name in "PATCHES", "_IN_A_BUDGET":
            kept = [patch for patch in getattr(api, name) if patch is not steps.standing_aside]
            monkeypatch.setattr(api, name, kept)
        monkeypatch.setattr(patches, "PATCHES", api.PATCHES)


def test_every_patch_applies_to_the_installed_libraries():
    assert not [patch.subject for patch in api.PATCHES if patch.examine()]
    assert [patch for patch in api.PATCHES if patch.needs] == [
        patch for patch in api.PATCHES if patch.needs and patch.otherwise
    ]


@pytest.mark.parametrize(
    "name",
    [
        "torch.distributed.Reducer._rebuild_buckets",
        "torch.serialization._save",
        "torch._C.Graph._export_onnx",
        "torch._dynamo.eval_frame._callback_from_stance",
        torch_private.BUILTIN_TABLE,
    ],
)
def test_a_missing_name_warns_once_and_the_budget_works(name, monkeypatch):
    monkeypatch.delattr(name)
    x = randn(40, 40)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            with tiled() as run:
                assert torch.equal(x + x, 2 * x)
    assert_tiled(run.report(), "add")
    (message,) = [str(warning.message) for warning in caught]
    assert name in message
    assert "upgrade that library or fullres" in message
    (problem,) = [finding for finding in patches.examine() if finding.is_problem]
    assert name in problem.text


def test_a_required_patch_says_to_upgrade_and_leaves_nothing_behind(monkeypatch):
    broken = replace(raw_access.materializing, needs=["torch._C._gone"])
    monkeypatch.setattr(api, "_IN_A_BUDGET", (broken,))
    methods = dict(vars(torch.Tensor))
    with pytest.raises(fullres.FullresError, match=r"_gone.*upgrade fullres"), tiled():
        pass
    assert dict(vars(torch.Tensor)) == methods
