"""Whatever fails, and wherever in a run: nothing stays pinned, nothing leaks, and the next call is right."""

import errno
import itertools
import os
import signal
from contextlib import suppress
from types import SimpleNamespace

import pytest
import torch

import aimdo
from aimdo.backends.platforms import glibc_aio
from aimdo.kernels.packing import Packing
from aimdo.storage import aio, reader
from aimdo.storage.packer import Packer
from aimdo.streaming.model import PagedModel
from tests.backends.fake_cuda import Status
from tests.streaming.test_compression import Everything
from tests.support import at_once
from tests.trust.rig import PAGE, SOURCES, WIDTH, Outage, fail_reads, rigged

X = torch.linspace(-1, 1, WIDTH)[None]


def at_every_position(folder, source, lasts, arm, errors, virtual_memory=True, layers=4, compresses=False):
    """Fail each position of a run in turn, until one is past its end. Return the names of what has failed.

    The first call of the run evicts an idle model and learns the order. The second has a new layout, and copies
    ahead. If it `compresses`, the run is the two calls after the first, in which that happens.
    """
    names = set()
    for position in itertools.count():
        with rigged(folder, virtual_memory) as rig:
            rig.pager.budget = 4 * PAGE
            idle, _ = rig.model(1)
            idle(X)
            model, reference = rig.model(layers, source, resident=2)
            if compresses:
                rig.allow_compression()
                rig.pager.policy, _ = Everything(), model(X)
            expected, outage = reference(X), Outage(position, lasts)
            arm(rig, outage)
            try:
                for _ in range(2):
                    with suppress(*errors):
                        assert torch.equal(model(X), expected)
                    if outage.struck:
                        break
                outage.end()
                if not outage.struck:
                    return names
                rig.assert_at_rest()
                for _ in range(3 if compresses else 1):
                    assert torch.equal(model(X), expected)
                rig.assert_all_comes_back()
            except Exception as error:
                raise AssertionError(f"at position {position}, after failures of {outage.struck}") from error
            names.add(outage.struck[0])


@pytest.mark.parametrize("lasts", [False, True], ids=["once", "until the call ends"])
@pytest.mark.parametrize(
    ("source", "virtual_memory", "status"),
    [
        *((source, True, "UNKNOWN") for source in SOURCES),
        ("RAM", False, "UNKNOWN"),
        ("RAM", True, "OUT_OF_MEMORY"),
    ],
)
def test_any_driver_call_may_fail(tmp_path, source, virtual_memory, status, lasts):
    def arm(rig, outage):
        rig.driver.outage, rig.driver.outage_status = outage, getattr(Status, f"CUDA_ERROR_{status}")

    errors = aimdo.DriverError, torch.OutOfMemoryError
    failed = at_every_position(tmp_path, source, lasts, arm, errors, virtual_memory)
    assert failed >= {"cuMemcpyHtoDAsync", "cuStreamWaitEvent", "cuEventSynchronize"}
    assert ("cuEventQuery" if source == "uncached file" else "cuMemHostRegister") in failed
    assert failed >= ({"cuMemMap", "cuMemUnmap"} if virtual_memory else {"cuMemAlloc", "cuMemFree"})


@pytest.mark.parametrize(
    ("source", "virtual_memory", "status", "lasts"),
    [
        ("RAM", True, "UNKNOWN", False),
        ("cached file", True, "UNKNOWN", True),
        ("RAM", False, "OUT_OF_MEMORY", False),
    ],
)
def test_any_driver_call_may_fail_during_compression(tmp_path, source, virtual_memory, status, lasts):
    def arm(rig, outage):
        rig.driver.outage, rig.driver.outage_status = outage, getattr(Status, f"CUDA_ERROR_{status}")

    errors = aimdo.DriverError, torch.OutOfMemoryError
    failed = at_every_position(tmp_path, source, lasts, arm, errors, virtual_memory, compresses=True)
    assert failed >= {"cuMemcpyDtoHAsync", "cuMemHostRegister", "cuStreamCreate", "cuEventElapsedTime"}


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_any_step_of_packing_may_be_cut_short(tmp_path, error):
    def arm(rig, outage):
        def failing(name, real):
            def call(*args, **kwargs):
                if outage.strikes(name):
                    raise error
                return real(*args, **kwargs)

            return call

        for owner, names in (Packer, "temporary move new_counts codec"), (Packing, "count pack unpack"):
            for name in names.split():
                rig.patch.setattr(owner, name, failing(name, getattr(owner, name)))

    failed = at_every_position(tmp_path, "RAM", False, arm, [error], compresses=True)
    assert failed == {"temporary", "move", "new_counts", "codec", "count", "pack", "unpack"}


@pytest.mark.parametrize(
    ("code", "lasts"),
    [(errno.EIO, False), (errno.EACCES, False), (errno.EIO, True)],
    ids=["once", "once and not worth a retry", "until the call ends"],
)
@pytest.mark.parametrize("way", ["into the cache", "on threads", "on glibc's threads"])
def test_any_read_may_fail(tmp_path, way, code, lasts):
    if way == "on glibc's threads" and not glibc_aio.library():
        pytest.skip("needs glibc")

    def arm(rig, outage):
        def duplicate(descriptor):
            return os.open(os.devnull, os.O_WRONLY) if outage.strikes("read") else os.dup(descriptor)

        fail_reads(code)(rig, outage)
        rig.patch.setattr(reader.Threads, "submit", at_once)
        rig.patch.setattr(reader, "THREADS", 1000)  # a descriptor for each read
        rig.patch.setattr(aio, "os", SimpleNamespace(dup=duplicate, close=os.close))
        if way == "on threads":
            rig.patch.setattr(glibc_aio, "library", lambda: None)

    source = "cached file" if way == "into the cache" else "uncached file"
    errors = [OSError] if lasts or code == errno.EACCES else []
    assert at_every_position(tmp_path, source, lasts, arm, errors, layers=6) == {"read"}  # reads run ahead too


@pytest.mark.parametrize(("source", "compresses"), [("RAM", False), ("uncached file", False), ("RAM", True)])
def test_ctrl_c_may_come_in_any_driver_call(tmp_path, source, compresses):
    def arm(rig, outage):
        def check(function, result, real=rig.backend._check):
            if outage.strikes(function.__name__):
                signal.raise_signal(signal.SIGINT)
            return real(function, result)

        rig.patch.setattr(rig.backend, "_check", check)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        failed = at_every_position(tmp_path, source, False, arm, [KeyboardInterrupt], compresses=compresses)
        assert failed >= {"cuMemcpyDtoHAsync" if compresses else "cuMemMap", "cuEventRecord"}
    finally:
        signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("virtual_memory", [True, False], ids=["pages", "allocations"])
def test_ctrl_c_may_come_before_or_within_any_layer(tmp_path, source, virtual_memory):
    def arm(rig, outage):
        def linear(*args):
            if outage.strikes("within"):
                raise KeyboardInterrupt
            return torch.nn.functional.linear(*args)

        def pin(*args, real=PagedModel.pin):
            if outage.strikes("before"):
                raise KeyboardInterrupt
            return real(*args)

        rig.patch.setattr("aimdo.models.fast_path.functional", SimpleNamespace(linear=linear))
        rig.patch.setattr(PagedModel, "pin", pin)

    failed = at_every_position(tmp_path, source, False, arm, [KeyboardInterrupt], virtual_memory)
    assert failed == {"before", "within"}


def test_a_ring_that_is_half_released_is_not_used_again(tmp_path):
    with rigged(tmp_path) as rig:
        model, reference = rig.model(2, resident=0)
        model(X)
        rig.driver.fail("cuMemAddressFree")
        with pytest.raises(aimdo.DriverError):
            rig.pager.budget = PAGE
        assert torch.equal(model(X), reference(X))
        rig.assert_all_comes_back()
