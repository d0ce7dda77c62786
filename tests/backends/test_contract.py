"""What every back end does."""

import ctypes
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from aimdo.backends.tensors import tensor_at
from tests.support import PAGE, MiB, run_child

pytestmark = pytest.mark.hip_too


@pytest.fixture
def backend(pager):
    return pager._device.backend


@pytest.fixture
def mapped(backend):
    address = backend.reserve(2 * PAGE)
    for page in address, address + PAGE:
        backend.map(page, PAGE)
    backend.finish_mapping()
    yield address
    backend.synchronize()
    for page in address, address + PAGE:
        backend.unmap(page, PAGE)
    backend.release(address, 2 * PAGE)


def random_bytes(nbytes):
    return torch.randint(256, [nbytes], dtype=torch.uint8)


def read(backend, address, nbytes, stream=0):
    target = torch.empty(nbytes, dtype=torch.uint8)
    backend.download(target.data_ptr(), address, nbytes, stream)
    return target


def test_memory_is_plausible(backend):
    free, total = backend.memory()
    assert 0 < free <= total and PAGE % backend.granularity == 0


def test_more_can_be_reserved_than_the_device_has(backend):
    nbytes = 4 * backend.memory().total // PAGE * PAGE
    address = backend.reserve(nbytes)
    assert address % 4096 == 0
    backend.release(address, nbytes)


def test_a_copy_spans_pages_and_torch_sees_it(backend, mapped):
    sent = random_bytes(PAGE)
    backend.upload(mapped + PAGE // 2, sent.data_ptr(), PAGE, 0)
    assert torch.equal(read(backend, mapped + PAGE // 2, PAGE), sent)
    assert torch.equal(tensor_at(backend.name, mapped + PAGE // 2, PAGE, torch.uint8, [PAGE]).cpu(), sent)


def test_remapping_a_page_leaves_its_neighbour_alone(backend, mapped):
    sent = random_bytes(PAGE)
    backend.upload(mapped, sent.data_ptr(), PAGE, 0)
    backend.synchronize()
    backend.unmap(mapped + PAGE, PAGE)
    backend.map(mapped + PAGE, PAGE)
    assert torch.equal(read(backend, mapped, PAGE), sent)


def test_an_event_orders_a_copy_from_locked_memory_on_another_stream(backend, mapped):
    sent, stream, event = random_bytes(2 * PAGE), backend.create_stream(), backend.create_event()
    backend.lock_host(sent.data_ptr(), sent.nbytes)
    backend.upload(mapped, sent.data_ptr(), sent.nbytes, stream)
    backend.record(event, stream)
    backend.wait(0, event)
    assert torch.equal(read(backend, mapped, sent.nbytes), sent)
    assert backend.is_done(event) and not backend.is_capturing(stream)
    backend.unlock_host(sent.data_ptr())
    backend.destroy_event(event)
    backend.destroy_stream(stream)


def test_a_new_thread_can_use_the_back_end(backend, mapped):
    sent = random_bytes(64)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(backend.self_test).result()
        pool.submit(backend.upload, mapped, sent.data_ptr(), 64, 0).result()
    assert torch.equal(read(backend, mapped, 64), sent)


def test_the_host_really_gives_memory_back(host):
    backend, process, nbytes = host._device.backend, psutil.Process(), 128 * MiB
    address = backend.reserve(nbytes)
    backend.map(address, nbytes)
    ctypes.memset(address, 1, nbytes)
    before = process.memory_info().rss
    backend.unmap(address, nbytes)
    assert before - process.memory_info().rss > 0.9 * nbytes
    backend.release(address, nbytes)


def test_an_unmapped_host_page_really_faults():
    child = run_child("""
        import ctypes, aimdo
        region = aimdo.init("cpu").vbar("1g").alloc(1)
        ctypes.string_at(region.address, 1)
    """)
    assert "access violation" in child.stderr or child.returncode in (-signal.SIGSEGV, -signal.SIGBUS)


def test_an_ordinary_allocation_holds_what_is_copied_to_it(backend):
    sent, address = random_bytes(PAGE + 5), backend.allocate(PAGE + 5)
    backend.upload(address, sent.data_ptr(), sent.nbytes, 0)
    assert address % 256 == 0 and torch.equal(read(backend, address, sent.nbytes), sent)
    backend.free(address, sent.nbytes)


def test_timed_events_give_the_time_between_them(backend):
    events = [backend.create_event(timed=True) for _ in range(2)]
    for event in events:
        backend.record(event, 0)
    assert backend.seconds_between(*events) >= 0
    for event in events:
        backend.destroy_event(event)
