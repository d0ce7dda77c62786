import gc
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import aimdo
from aimdo.core import budget
from aimdo.errors import DriverError
from aimdo.pager import fault_all
from tests.support import PAGE, allow, counting, paged, picture, reraise, touch


def test_a_lower_budget_evicts_at_once_and_a_higher_one_lets_residency_grow_back(pager):
    vbar, regions = paged(pager, 8)
    touch(*regions)
    allow(pager, 3 * PAGE)
    assert picture(vbar) == "11100000"
    allow(pager, 6 * PAGE)
    touch(*regions * 2)
    assert picture(vbar) == "11111100"
    stats = pager.stats()
    assert stats.used_bytes == pager.budget and stats.peak_bytes >= 8 * PAGE


@pytest.mark.parametrize("policy", ["auto", "spread", "watermark"])
def test_a_steady_loop_maps_and_unmaps_nothing(pager, policy):
    pager.policy = policy
    allow(pager, 10 * PAGE)
    vbar = pager.vbar("1GiB")
    regions = [vbar.alloc(PAGE * tenths // 10) for tenths in (7, 23, 3, 31, 10, 16) * 3]
    touch(*regions * 4)
    with counting(pager._device.backend, "map", "unmap", "synchronize") as calls:
        granted = touch(*regions * 10)
    assert not calls and any(granted) and not all(granted)


@pytest.mark.parametrize("lag", [0, 3])
def test_residency_follows_another_program(fake, driver, lag):
    aimdo.init("cpu", headroom=4 * PAGE)
    vbar, regions = paged(fake, 32)
    touch(*regions)
    driver.lag = lag
    touch(*regions)

    driver.taken += driver.free  # all of it, the headroom too
    touch(*regions[: lag + 1])
    assert driver.free == 4 * PAGE
    touch(*regions * 3)
    assert vbar.resident_bytes == 28 * PAGE  # late readings did not evict it again and again

    driver.taken = 0
    touch(*regions * 3)
    assert vbar.resident_bytes == 32 * PAGE


def test_a_program_that_takes_whatever_is_freed_is_noticed_each_time(fake, driver):
    aimdo.init("cpu", headroom=4 * PAGE)
    vbar, regions = paged(fake, 32)
    touch(*regions)
    for resident in 28, 24, 20:
        driver.taken += driver.free
        touch(regions[0])
        assert vbar.resident_bytes == resident * PAGE


def test_a_reading_that_does_not_change_is_believed_in_the_end(fake, driver, monkeypatch):
    vbar, regions = paged(fake, 8)
    touch(*regions)
    driver.taken += driver.free
    fake.stats()
    driver.taken += vbar.evict(4 * PAGE)
    fake.stats()
    assert fake._device.budget.room == 4 * PAGE
    monkeypatch.setattr(budget, "LAG_SECONDS", -1)  # Windows's clock may not have moved
    fake.stats()
    assert fake._device.budget.room == 0


def test_a_driver_with_less_than_it_reported_costs_residency_not_an_error(fake, driver):
    vbar, regions = paged(fake, 8)
    driver.lag = 1000
    fake.stats()
    driver.taken = driver.total - 5 * PAGE
    assert touch(*regions) == [True] * 5 + [False] * 3
    fake.buffer("1g").get(3 * PAGE)
    assert vbar.resident_bytes <= 2 * PAGE


def test_a_budget_that_cannot_be_evicted_down_to_is_not_kept(fake, monkeypatch):
    vbar, regions = paged(fake, 4)
    touch(*regions)
    with monkeypatch.context() as patch, pytest.raises(DriverError):
        patch.setattr(fake._device.backend, "unmap", lambda *_: reraise(DriverError("the driver refuses")))
        fake.budget = PAGE
    assert fake.budget is None
    fake.budget = PAGE
    assert picture(vbar) == "1000"


def test_thousands_of_dropped_vbars_and_buffers_leave_nothing_behind(fake, driver):
    for lap in range(2000):
        vbar, regions = paged(fake, 2)
        touch(*regions)
        cycle = [vbar, fake.buffer(PAGE).get(1)]
        if lap % 2:
            cycle.append(cycle)
        if lap % 100 == 0:
            gc.collect()
    del vbar, regions, cycle
    gc.collect()
    assert not driver.leaks()


def test_ctrl_c_between_a_driver_call_and_the_books_waits_for_the_books(fake, driver, monkeypatch):
    vbar, (region,) = paged(fake, 1)
    real = fake._device.backend.map
    monkeypatch.setattr(
        fake._device.backend, "map", lambda *args: (real(*args), signal.raise_signal(signal.SIGINT))
    )
    with pytest.raises(KeyboardInterrupt):
        region.fault()
    assert picture(vbar) == "1" and len(driver.mappings) == 1
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler and gc.isenabled()


@pytest.mark.parametrize("policy", ["auto", "watermark"])
def test_threads_at_random_never_lose_what_a_signature_vouches_for(pager, policy):
    pager.policy = policy
    allow(pager, 12 * PAGE)

    def user(seed):
        rng, vbar, written, kept = random.Random(seed), pager.vbar("1GiB"), {}, 0
        regions = [vbar.alloc(rng.randrange(1, 2 * PAGE)) for _ in range(8)]
        changes = [vbar.prioritize] * 5 + [vbar.deprioritize, lambda: vbar.evict(PAGE), pager.check]
        for lap in range(400):
            if rng.random() < 0.2:
                rng.choice(changes)()
            region = rng.choice(regions)
            with region.pinned() as signature:
                if signature is not None:
                    view = region.tensor(torch.uint8, [region.nbytes])
                    if signature in written:
                        assert view[0].item() == view[-1].item() == written[signature]
                        kept += 1
                    written[signature] = lap % 256
                    view.fill_(lap % 256)
            assert pager.stats().resident_bytes <= 12 * PAGE
        return kept

    with ThreadPoolExecutor(3) as pool:
        assert sum(pool.map(user, range(3))) > 0


def test_why_names_a_page_that_is_larger_than_the_budget():
    pager = aimdo.init("cpu", budget="16MiB")
    vbar = pager.vbar("1GiB")
    assert vbar.alloc(1000, "small").fault() is None
    assert "a page takes 32.0 MiB, more than `budget`" in pager.why("small")


def test_several_regions_are_granted_together_or_not_at_all(pager):
    vbar, regions = paged(pager, 4)
    states = [region._state for region in regions]
    vbar.set_watermark(3 * PAGE)
    assert len(set(fault_all(pager._device, states[:2]))) == 2
    assert fault_all(pager._device, states[1:]) is None
    assert [state.pins for state in states] == [1, 1, 0, 0]


def test_a_vbar_that_is_dropped_while_the_pager_closes_is_released_once(fake, monkeypatch):
    vbars, backend = [fake.vbar(PAGE)], fake._device.backend
    released, real = [], backend.release
    monkeypatch.setattr(backend, "release", lambda *args: (vbars.clear(), released.append(real(*args))))
    fake.close()
    assert len(released) == 1
