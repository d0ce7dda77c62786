import ctypes
import gc
import os
import signal
import sys

import pytest
import torch

import aimdo
from aimdo import registry
from aimdo.backends import workarounds
from tests.backends.fake_cuda import FakeBackend, FakeDriver
from tests.backends.hip import standin
from tests.support import PAGE


def pytest_addoption(parser):
    parser.addoption("--allocator", default="native", choices=["native", "pluggable"], help="for GPU tests")
    parser.addoption("--hip-everywhere", action="store_true", help="run every test of a pager on the HIP stand-in")
    parser.addoption("--soak", type=float, default=6, metavar="SECONDS", help="how long each soak lasts")


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs start with it ignored
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of a hundred children compiles the package again
    torch.tanh(torch.ones(1))  # if the first call is on several threads, it now and then gives other bits
    if config.getoption("allocator") == "pluggable" and torch.cuda.is_available():
        aimdo.init("cuda", allocator="pluggable").close()  # now: importing the tests' libraries can start CUDA


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """No workers on a GPU, where some tests take the whole card. Each needs a few GB of RAM."""
    if torch.cuda.is_available():
        return 0
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # or their idle threads spin on each other's cores
    return min(os.cpu_count(), 4)


def pytest_generate_tests(metafunc):
    chosen = [mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")]
    if "back_end" in metafunc.fixturenames and "back_end" not in chosen:
        wants_hip = metafunc.definition.get_closest_marker("hip_too") or metafunc.config.getoption(
            "hip_everywhere"
        )
        names = ["host", "fake", *(["hip"] if wants_hip else []), pytest.param("cuda", marks=pytest.mark.gpu)]
        metafunc.parametrize("back_end", names)


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


def pytest_collection():
    gc.disable()  # importing the libraries makes millions of objects, and little garbage


def pytest_collection_finish():
    gc.enable()
    gc.freeze()  # tests collect garbage often, and need not walk through torch each time


def pytest_runtest_logfinish():
    """Nor through what earlier tests have imported or cached. Their garbage goes first, or it would stay."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def allocator(request):
    return request.config.getoption("allocator")


@pytest.fixture(autouse=True)
def sound_books():
    """After every test, the books are checked and nothing is left open."""
    torch.manual_seed(0)
    with torch.no_grad():
        yield
    close_pagers()


@pytest.fixture(autouse=True)
def untuned_inductor():
    """torchao switches this on for the whole process as it quantizes, and a GPU's graphs then differ."""
    yield
    if config := sys.modules.get("torch._inductor.config"):
        config.coordinate_descent_tuning = False


def close_pagers():
    for pager in [each.pager for each in registry._devices.values()]:
        try:
            pager.check()
        finally:
            pager.close()
    registry._devices.clear()


@pytest.fixture
def driver(monkeypatch):
    """Puts the CUDA back end, over a fake driver, in the place of the device "cpu"."""
    fake = FakeDriver()
    monkeypatch.setattr(registry, "HostBackend", lambda: FakeBackend(fake))
    return fake


@pytest.fixture
def launches(request, monkeypatch):
    """Gives the fake driver the gather kernel that a GPU has, and lists its launches."""
    from tests.backends.fake_kernels import give_gather_kernel  # not before the allocator is attached

    if getattr(request.node, "callspec", None) and request.node.callspec.params.get("back_end") == "fake":
        return give_gather_kernel(request.getfixturevalue("driver"), monkeypatch)
    return None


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


@pytest.fixture
def rocm(monkeypatch, tmp_path):
    """Puts the HIP back end, over the stand-in, in the place of the device "cpu". No rule may be broken."""
    if not standin.can_run():
        pytest.skip("needs a C compiler, on Linux without ROCm")
    library = standin.StandIn()
    before = bytes(library.state)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(registry, "HostBackend", standin.StandInBackend)
    monkeypatch.setattr(
        workarounds, "ALL", tuple(each for each in workarounds.ALL if each is not workarounds.PROBE)
    )
    yield library
    library.fail("")
    close_pagers()
    breaches = library.state.breaches
    ctypes.memmove(ctypes.addressof(library.state), before, len(before))
    assert not breaches, library.latest_breach


@pytest.fixture
def hip(rocm):
    return aimdo.init("cpu", page_size=PAGE, headroom=0)


@pytest.fixture
def pager(request, back_end):
    """A pager with pages of 2 MiB, on each back end in turn."""
    return request.getfixturevalue(back_end)
