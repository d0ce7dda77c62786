"""The `cudaMalloc` hook, called through its machine code, over a fake runtime."""

import ctypes
import signal

import pytest

from aimdo.allocator.native import Hook
from tests.support import PAGE, paged, touch


class Runtime:
    malloc_address, passes_exceptions = None, True

    def __init__(self, driver):
        self.driver, self.device, self.sizes, self.interrupts = driver, 0, [], 0

    def current_device(self):
        return self.device

    def malloc(self, out, nbytes):
        if nbytes > self.driver.free:
            return 2
        self.driver.taken += nbytes
        self.sizes.append(nbytes)
        if self.interrupts:
            self.interrupts -= 1
            signal.raise_signal(signal.SIGINT)
        return 0

    def free(self, out):
        self.driver.taken -= self.sizes.pop()


@pytest.fixture
def runtime(fake, driver):
    runtime = Runtime(driver)
    hook = Hook(runtime)
    hook.devices[0] = fake._device
    runtime.hooked = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t)(hook.gate.address)
    driver.taken = driver.total - 8 * PAGE
    return runtime


def test_an_allocation_evicts_just_enough(fake, runtime):
    vbar, regions = paged(fake, 8)
    touch(*regions)
    assert runtime.hooked(None, 3 * PAGE) == 0 and vbar.resident_bytes == 5 * PAGE


def test_real_exhaustion_is_reported_as_the_runtime_would(fake, runtime):
    vbar, regions = paged(fake, 8)
    touch(*regions)
    with regions[0].pinned():
        assert runtime.hooked(None, 8 * PAGE) == 2
        assert vbar.resident_bytes == PAGE and not runtime.sizes


def test_other_devices_and_closed_pagers_are_left_alone(fake, runtime):
    vbar, regions = paged(fake, 8)
    touch(*regions)
    runtime.device = 1
    assert runtime.hooked(None, PAGE) == 2 and vbar.resident_bytes == 8 * PAGE
    runtime.device = 0
    fake.close()
    assert runtime.hooked(None, PAGE) == 0


def test_ctrl_c_in_the_hook_arrives_afterwards_and_leaks_nothing(runtime):
    runtime.interrupts = 1
    with pytest.raises(KeyboardInterrupt):
        runtime.hooked(None, PAGE)
        runtime.current_device()
    assert runtime.sizes == [PAGE]
