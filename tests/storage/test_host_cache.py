import gc
import sys

import psutil
import pytest
import torch
from torch import nn

import aimdo
from aimdo.errors import DriverError
from tests.support import LAYER, Chain, MiB, inputs, offloaded


def test_weights_are_locked_where_they_are_and_the_memory_comes_back(pager):
    def make(layers):
        return nn.ModuleList(nn.Linear(1024, 33 * 256, bias=False) for _ in range(layers))

    def use(model):
        aimdo.offload(model, device=pager.device)
        pager.vbars[0].set_watermark(0)
        return [layer(inputs(pager)).sum().item() for layer in model]

    def rss():
        gc.collect()
        return psutil.Process().memory_info().rss - (pager.stats().staging_bytes if pager.device == "cpu" else 0)

    use(make(5))  # libraries load, and the ring is touched
    before, size = rss(), 20 * 33 * MiB
    model = make(20)
    use(model)
    assert pager.stats().host_bytes == pager.stats().locked_bytes == size
    assert rss() - before < 1.1 * size
    del model
    assert rss() - before < 0.1 * size or sys.platform == "win32"  # where torch keeps what it frees
    assert pager.stats().locked_bytes == 0


def test_when_locking_fails_only_speed_is_affected(pager, monkeypatch, caplog):
    backend, lock = pager._device.backend, pager._device.backend.lock_host

    def lock_two(address, nbytes, read_only):
        if pager._device.counters.locked_bytes < 2 * LAYER:
            return lock(address, nbytes)
        lock(4096, nbytes)  # a real driver really fails at this
        backend.unlock_host(4096)
        raise DriverError("locking failed")

    monkeypatch.setattr(backend, "lock_host", lock_two)
    model, reference = offloaded(pager, Chain(8), share=0.5)
    x = inputs(pager)
    assert all(torch.equal(model(x), reference(x)) for _ in range(3))
    assert pager.stats().locked_bytes == 2 * LAYER
    assert len(caplog.records) == 1 and "only speed is affected" in caplog.text


@pytest.mark.parametrize("limit", ["host_budget", "driver"])
def test_locked_bytes_are_those_that_the_driver_holds(fake, driver, limit):
    if limit == "driver":
        driver.lockable = 3 * LAYER
    else:
        aimdo.init("cpu", host_budget=3 * LAYER)
    model, reference = offloaded(fake, Chain(8), share=0.5)
    x = inputs(fake)
    assert torch.equal(model(x), reference(x))
    with_ring = 2 * LAYER + 3 * LAYER // 8  # through which the weights in scratch files pass
    assert (
        fake.stats().locked_bytes == sum(driver.locked.values()) == (3 * LAYER if limit == "driver" else with_ring)
    )
