"""A kernel is loaded once for each device, however many pagers come and go."""

import gc
import weakref

import pytest

from aimdo.backends.cuda import CudaBackend
from aimdo.kernels import build
from tests.backends.fake_cuda import FakeDriver


@pytest.fixture
def driver(monkeypatch):
    monkeypatch.setattr(build, "compile_source", lambda source, architecture: source.encode())
    monkeypatch.setattr(build, "_loaded", {})
    return FakeDriver()


def test_a_new_back_end_takes_over_the_kernels_of_its_device(driver):
    for index in 0, 0, 1, 0, 1:
        backend = CudaBackend(index, driver)
        assert build.kernel(backend, "one", 1) and build.kernel(backend, "two", 1)
    assert driver.modules == [b"one", b"two"] * 2


def test_they_keep_no_later_back_end_alive(driver):
    first, second = CudaBackend(0, driver), CudaBackend(0, driver)
    assert build.kernel(first, "one", 1) is build.kernel(second, "one", 1)
    second = weakref.ref(second)
    gc.collect()
    assert second() is None


def test_a_load_that_failed_is_tried_again_by_the_next_back_end(driver, caplog):
    driver.fail("cuModuleLoadData")
    first = CudaBackend(0, driver)
    assert build.kernel(first, "one", 1) is build.kernel(first, "one", 1) is None
    assert caplog.text.count("plain torch takes the place") == 1
    assert build.kernel(CudaBackend(0, driver), "one", 1)
