import ctypes

import pytest

import aimdo
from aimdo.backends.platforms.dxgi import Adapter
from tests.backends.fake_dxgi import DEVICE_REMOVED, LUID, NO_INTERFACE, FakeDxgi
from tests.support import GiB, reraise


@pytest.fixture
def dxgi(monkeypatch):
    return FakeDxgi(budget=23 * GiB, usage=5 * GiB).install(monkeypatch)


def test_an_adapter_follows_the_budget_and_holds_one_reference_until_it_dies(dxgi):
    adapter = Adapter.find(LUID)
    assert adapter.memory() == (23 * GiB, 5 * GiB)
    dxgi.budget = lambda: 4 * GiB
    assert adapter.memory() == (4 * GiB, 5 * GiB) and dxgi.leaks() == {"adapter": 1}
    del adapter
    assert not dxgi.leaks()


@pytest.mark.parametrize("luid", [LUID[::-1], LUID[:-1] + b"\0", LUID + b"\0", b""], ids=bytes.hex)
def test_another_luid_finds_nothing(dxgi, luid):
    assert Adapter.find(luid) is None and not dxgi.leaks()


@pytest.mark.parametrize("call", ["CreateDXGIFactory1", "EnumAdapterByLuid"])
def test_a_dxgi_that_is_too_old_finds_nothing(dxgi, call):
    dxgi.failures[call] = NO_INTERFACE
    assert Adapter.find(LUID) is None and not dxgi.leaks()


def test_without_dxgi_nothing_is_found(monkeypatch):
    assert Adapter.find(LUID) is None
    monkeypatch.setattr(ctypes, "WinDLL", lambda name, winmode: reraise(FileNotFoundError(name)), raising=False)
    assert Adapter.find(LUID) is None


def test_a_failed_query_is_named_with_its_code(dxgi):
    dxgi.failures["QueryVideoMemoryInfo"] = DEVICE_REMOVED
    with pytest.raises(aimdo.DriverError, match=r"QueryVideoMemoryInfo.*0x887a0005"):
        Adapter.find(LUID).memory()
