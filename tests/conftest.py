import gc

import pytest
import torch

import aimdo
from aimdo import devices
from tests.fake_cuda import FakeBackend, FakeDriver
from tests.support import PAGE


def pytest_addoption(parser):
    parser.addoption("--allocator", default="native", choices=["native", "pluggable"], help="for GPU tests")


def pytest_configure(config):
    if config.getoption("allocator") == "pluggable" and torch.cuda.is_available():
        aimdo.init("cuda", allocator="pluggable").close()  # now: importing the tests' libraries can start CUDA


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


def pytest_collection_finish():
    gc.freeze()  # tests collect garbage often, and need not walk through torch each time


@pytest.fixture(scope="session")
def allocator(request):
    return request.config.getoption("allocator")


@pytest.fixture(autouse=True)
def sound_books():
    """After every test, the books are checked and nothing is left open."""
    torch.manual_seed(0)
    with torch.no_grad():
        yield
    for pager in list(devices._pagers.values()):
        try:
            pager.check()
        finally:
            pager.close()
    devices._pagers.clear()


@pytest.fixture
def driver(monkeypatch):
    """Puts the CUDA back end, over a fake driver, in the place of the device "cpu"."""
    fake = FakeDriver()
    monkeypatch.setattr(devices, "HostBackend", lambda: FakeBackend(fake))
    return fake


@pytest.fixture
def host():
    return aimdo.init("cpu", page_size=PAGE)


@pytest.fixture
def fake(driver):
    return aimdo.init("cpu", page_size=PAGE, headroom=0)


@pytest.fixture
def cuda(allocator):
    pager = aimdo.init("cuda", page_size=PAGE, allocator=allocator)
    square = torch.ones(64, 64, device="cuda")
    torch.addmm(square[0], square, square @ square)  # cuBLAS takes its workspaces
    gc.collect()
    torch.cuda.empty_cache()
    return pager


@pytest.fixture(params=["host", "fake", pytest.param("cuda", marks=pytest.mark.gpu)])
def pager(request):
    """A pager with pages of 2 MiB, on each back end in turn."""
    return request.getfixturevalue(request.param)
