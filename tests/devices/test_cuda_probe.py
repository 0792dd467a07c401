"""The cap that a budget puts on CUDA's allocator, against a model of its figures."""

from types import SimpleNamespace

import pytest
import torch

from fullres.devices import nvml
from fullres.devices.cuda import CudaProbe
from fullres.sizes import GIB


class Card:
    def __init__(self):
        self.total, self.others, self.fraction = 16 * GIB, 0, 1.0
        self.allocated = self.gaps = self.cached = 0

    @property
    def cap(self):
        return self.fraction * self.total

    def memory_reserved(self, device=None):
        return self.allocated + self.gaps + self.cached

    max_memory_reserved = memory_reserved

    def mem_get_info(self, device):
        return self.total - self.others - self.memory_reserved(), self.total

    def memory_stats_as_nested_dict(self, device):
        figures = {
            "reserved": self.memory_reserved(), "allocated": self.allocated,
            "active": self.allocated, "inactive_split": self.gaps,
        }  # fmt: skip
        return {f"{kind}_bytes": {"all": {"current": n}} for kind, n in figures.items()}

    def empty_cache(self):
        self.cached = 0

    def get_per_process_memory_fraction(self, device):
        return self.fraction

    def set_per_process_memory_fraction(self, fraction, device):
        assert isinstance(fraction, float)
        assert 0 <= fraction <= 1
        self.fraction = fraction


@pytest.fixture
def card(monkeypatch):
    card = Card()
    for name in vars(Card):
        if not name.startswith("_") and name != "cap":
            monkeypatch.setattr(torch.cuda, name, getattr(card, name))
    return card


def new_probe():
    return CudaProbe(torch.device("cuda:0"))


@pytest.mark.parametrize(("own", "limit", "cap"), [(1.0, 4, 4), (1.0, 32, 16), (0.125, 4, 2)])
def test_the_cap_never_loosens_the_users_own_and_is_undone(card, own, limit, cap):
    card.fraction = own
    probe = new_probe()
    probe.start(limit * GIB)
    assert card.cap == cap * GIB
    probe.stop()
    assert card.fraction == own


def test_spare_memory_counts_other_processes_and_keeps_the_cache(card):
    idle = new_probe().spare()
    card.others, card.allocated, card.gaps, card.cached = 4 * GIB, 2 * GIB, GIB, 3 * GIB
    assert new_probe().spare() == idle - 6 * GIB  # The gaps serve later tensors.
    assert card.cached == 3 * GIB


def test_a_cache_above_the_limit_is_released_at_entry(card):
    card.allocated, card.cached = GIB, 8 * GIB
    new_probe().start(4 * GIB)
    assert (card.memory_reserved(), card.cap) == (GIB, 4 * GIB)


def test_tensors_above_the_limit_at_entry_get_room_to_spill(card):
    card.allocated = 6 * GIB
    probe = new_probe()
    probe.start(4 * GIB)
    assert card.cap > probe.used() == 6 * GIB
    card.allocated, card.cached = GIB, 5 * GIB
    assert probe.used() == GIB
    assert (card.memory_reserved(), card.cap) == (GIB, 4 * GIB)
    assert probe.peak() == 6 * GIB


def test_no_cap_comes_back_after_the_end(card):
    card.allocated = 6 * GIB
    probe = new_probe()
    probe.start(4 * GIB)
    probe.stop()
    card.allocated = GIB
    probe.used()
    assert card.fraction == 1


@pytest.mark.parametrize(("status", "lost"), [(0, 5 * GIB), (6, 0)], ids=["answers", "fails"])
@pytest.mark.parametrize(
    ("system", "release"), [("win32", "11"), ("linux", "5.15.167.4-microsoft-standard-WSL2")]
)
def test_under_windows_other_programs_memory_is_not_spare(
    card, monkeypatch, status, lost, system, release
):
    pynvml = pytest.importorskip("pynvml")

    def handle_of(uuid):
        if status or uuid != "GPU-12-ab":
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)

    memory = SimpleNamespace(free=card.total - 5 * GIB)
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlShutdown", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", handle_of)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lambda handle: memory)
    by_cuda = new_probe().spare()
    monkeypatch.setattr(nvml, "sys", SimpleNamespace(platform=system))
    monkeypatch.setattr(nvml.platform, "release", lambda: release)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="12-ab")
    )
    assert new_probe().spare() == by_cuda - lost
