"""The pluggable allocator's heap, on the fake driver."""

import ctypes
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from aimdo.allocator.memory_stats import MemoryStats
from aimdo.allocator.trampoline import Gate
from aimdo.errors import NoRoom
from tests.support import Activations, MiB, counting


@pytest.fixture
def torch_side(fake):
    return Activations(fake)


def test_blocks_from_many_threads_never_overlap_and_all_memory_comes_back(torch_side, driver):
    gate = Gate(torch_side.heap.allocate, "KiK")
    allocate = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int, ctypes.c_size_t)(gate.address)

    def user(mark):
        rng, live = random.Random(mark), []
        for lap in range(1500):
            nbytes = int(2 ** rng.uniform(0, 21.5))
            live.append((allocate(nbytes, 0, mark % 2), nbytes))
            assert live[-1][0] % 512 == 0
            ctypes.memset(live[-1][0], mark, nbytes)
            while len(live) > (20 if lap < 1499 else 0):
                address, nbytes = live.pop(rng.randrange(len(live)))
                assert ctypes.string_at(address, nbytes) == bytes([mark]) * nbytes
                torch_side.free(address)
            if lap % 300 == 0:
                torch_side.heap.empty_cache()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(user, [1, 2, 3]))
    torch_side.heap.empty_cache()
    assert not driver.mappings and all(arena.is_empty for arena in torch_side.account.arenas.values())


def test_a_block_is_reused_on_its_own_stream_only(torch_side):
    address = torch_side.allocate(1000, stream=1)
    torch_side.free(address)
    assert torch_side.allocate(1000, stream=2) != address
    assert torch_side.allocate(1000, stream=1) == address
    assert torch_side.allocate(0) == 0


def test_a_block_waits_for_the_streams_recorded_on_it(torch_side, driver):
    address = torch_side.allocate(16 * MiB)
    driver.late.add(77)
    driver.launch(77, lambda: driver.read(address, 1))
    torch_side.heap.record_stream(address, 77)
    torch_side.free(address)
    assert torch_side.allocate(16 * MiB) != address
    driver._run(77)
    assert torch_side.allocate(16 * MiB) == address and not driver.events


def test_freed_neighbours_serve_a_larger_block_without_mapping(fake, torch_side):
    for address in [torch_side.allocate(20 * MiB) for _ in range(4)]:
        torch_side.free(address)
    with counting(fake._device.backend, "map") as calls:
        torch_side.allocate(80 * MiB)
    assert not calls


def test_a_new_size_releases_no_more_idle_blocks_than_it_needs(torch_side):
    for address in [torch_side.allocate(size * MiB) for size in (4, 4, 24)]:
        torch_side.free(address)
    torch_side.allocate(20 * MiB)
    with counting(torch_side.heap, "_allocate_slowly") as calls:
        torch_side.allocate(4 * MiB), torch_side.allocate(4 * MiB)
    assert not calls and torch_side.account.held == 32 * MiB


def test_idle_pages_between_live_blocks_are_given_back(torch_side):
    _, middle, _ = (torch_side.allocate(size * MiB) for size in (16, 64, 16))
    torch_side.free(middle)
    torch_side.heap.empty_cache()
    assert torch_side.account.held == 32 * MiB


def test_a_graphs_memory_is_its_own_until_it_is_released(torch_side, driver):
    heap = torch_side.heap
    heap.begin_pool(0, 1, 0)
    driver.capturing.add(9)
    address = torch_side.allocate(MiB, stream=9)
    torch_side.free(address)
    heap.empty_cache()
    driver.capturing.clear()
    heap.end_pool(0, 1, 0)
    heap.empty_cache()
    other = torch_side.allocate(MiB, stream=9)
    assert other != address and driver.read(address, 1)
    torch_side.free(other)
    heap.release_pool(0, 1, 0)
    heap.empty_cache()
    assert not driver.mappings


def test_a_failed_allocation_leaves_nothing_behind_even_after_the_pager_is_closed(fake, torch_side, driver):
    fake.close()
    driver.taken = driver.total - 64 * MiB
    for nbytes in 80 * MiB, 1 << 50:
        with pytest.raises(NoRoom):
            torch_side.allocate(nbytes)
    torch_side.spike(48 * MiB)
    torch_side.allocate(48 * MiB, stream=1)
    assert torch_side.account.usage() == (48 * MiB, 0, 96 * MiB)


def test_more_tensors_than_the_ring_of_frees_can_hold_are_refused(fake):
    torch_side = Activations(fake, capacity=8)
    addresses = [torch_side.allocate(1) for _ in range(8)]
    with pytest.raises(NoRoom, match="more than 8 tensors"):
        torch_side.allocate(1)
    for address in addresses:
        torch_side.free(address)
    assert [torch_side.allocate(4096) for _ in range(8)]


def test_figures_follow_the_heap(torch_side):
    figures = MemoryStats(torch_side.heap)
    torch_side.spike(8 * MiB)
    torch_side.allocate(2 * MiB)
    stats = figures.stats(0)
    assert stats["allocated_bytes"]["all"] == {
        "current": 2 * MiB,
        "peak": 8 * MiB,
        "allocated": 10 * MiB,
        "freed": 8 * MiB,
    }
    assert stats["reserved_bytes"]["all"]["current"] == figures.snapshot()["segments"][0]["total_size"] == 16 * MiB
    figures.reset_peaks(0)
    figures.reset_totals(0)
    assert figures.stats(0)["allocated_bytes"]["all"] == {
        "current": 2 * MiB,
        "peak": 2 * MiB,
        "allocated": 0,
        "freed": 0,
    }


def test_the_peak_is_exact_while_frees_wait(torch_side):
    for nbytes in 4096, 1024:
        for address in [torch_side.allocate(nbytes) for _ in range(4)]:
            torch_side.free(address)
    MemoryStats(torch_side.heap).reset_peaks(0)
    for nbytes in [4096, 1024] * 10:
        torch_side.spike(nbytes)
    assert torch_side.account.peak_live == 4096
    torch_side.allocate(4096), torch_side.allocate(1024)
    assert torch_side.account.peak_live == 5120
