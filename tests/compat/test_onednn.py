"""Kernels for ever new sizes do not fill a small budget."""

import os

import pytest
from fresh_process import linux, measured

import fullres

VARIABLES = "ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"


@pytest.fixture(autouse=True)
def unset(monkeypatch):
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)


def test_the_users_setting_wins_and_nothing_stays(monkeypatch):
    monkeypatch.setenv(VARIABLES[0], "7")
    with fullres.budget("120MiB", device="cpu"):
        assert [os.environ.get(name) for name in VARIABLES] == ["7", "128"]
    with fullres.budget("2GiB", device="cpu"):
        assert [os.environ.get(name) for name in VARIABLES] == ["7", None]


@pytest.mark.heavy
@pytest.mark.slow
@linux
@pytest.mark.parametrize(
    ("before", "mib"), [("", 48), ("nn.Conv2d(2, 2, 5)(torch.rand(2, 2, 9, 9))", 64)]
)
def test_a_new_size_at_every_step(before, mib):
    """After an earlier convolution, one of the two caches keeps its full size."""
    (peak,) = measured(f"""
        {before}
        with fullres.budget("{mib}MiB", device="cpu"):
            layer = nn.Conv2d(16, 16, 5, padding=2)
            for step in range(700):
                x = torch.rand(2, 16, 20 + step % 23, 20 + step // 7, requires_grad=True)
                layer(x).mean().backward()
    """)
    assert peak <= mib
